"""Prepares a language model's run: opens the model and the data, and makes every choice left open."""

import functools

from meshwright.config.language import DataConfig, LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.corpus import Corpus
from meshwright.data.text.sources import TextSource, find_sources
from meshwright.data.v1 import files as v1_files
from meshwright.io.terminal import counted
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.store.run_folder import TRAINING_SET, RunFolder
from meshwright.tasks.next_token.batches import TokenBatches
from meshwright.tasks.next_token.choices import open_decoder, with_model_choices
from meshwright.tasks.next_token.custom_loss import CustomLoss
from meshwright.tasks.next_token.held_out import judge_of
from meshwright.tasks.next_token.samples import generate_samples
from meshwright.tasks.next_token.task import DEFAULT_BATCH_SIZE, DEFAULT_SEQ_LEN, NextToken
from meshwright.training.batches import NOTHING_HELD_OUT
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_SHORTEST_SEQ_LEN = 64
_FEW_SEQUENCES = 16
_FEWEST_SCORED = 4


def prepare(
    task_class: type[NextToken], config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool
) -> RunSetup:
    name = config.model.path
    model = open_decoder(config, loader)
    sources, validation_sources = _find_sources(config.data)
    settled = pinned(with_model_choices(config, model.config, scan), model, sources, validation_sources)
    if model.weights.checked_early:  # A download waits until the data is known to be good.
        model.weights.fingerprint()
    own_validation = [source.validation for source in sources if source.validation]
    corpus = _read_corpus(config, model, sources, validation_sources or own_validation)

    count = corpus.num_sequences
    num_held_out = corpus.num_validation_sequences
    steps_per_epoch = count / (config.batch_size or DEFAULT_BATCH_SIZE)
    config = scheduled(
        revised(settled, {"data.seq_len": corpus.seq_len}),
        count,
        num_held_out,
        batch_size=DEFAULT_BATCH_SIZE,
        epochs=3 if steps_per_epoch <= 200 else 1,
        lr=6e-4 if config.model.path is None else 2e-4 if config.lora.rank else 5e-5,
        longest_validation_gap=1000,
    )
    limit = _validation_limit(config, run, 0 if validation_sources or own_validation else num_held_out)
    config = revised(config, {"data.validation_limit": limit})
    corpus.limit_validation(limit or num_held_out)
    num_scored = corpus.num_validation_sequences
    task = task_class.build(model, config, loader)
    task.custom_loss = CustomLoss(config.loss_function, corpus.seq_len) if config.loss_function else None
    batches = TokenBatches(
        corpus,
        model.tokenizer,
        {"data": corpus.fingerprint, TRAINING_SET: str(count)},
        {"validation_loss": range(num_scored)} if num_held_out else {},
    )
    facts = {
        **task.facts(name),
        "Data": f"{counted(corpus.total('examples'), 'example')}, "
        f"{counted(corpus.total('trained_tokens'), 'target token')}; "
        f"{counted(count, 'sequence')} of {corpus.seq_len:,} to train on, {num_held_out:,} held out",
        "Schedule": schedule_text(config, count, "sequence"),
    }
    notes = model.notes + [note for part in corpus.parts for note in part.notes()]
    if config.data.validation_fraction and not num_held_out:
        notes.append(NOTHING_HELD_OUT)
    if num_scored < num_held_out:
        notes.append(
            f"The held-out loss is that of {num_scored:,} of the {num_held_out:,} held-out sequences, to keep it quick "
            "beside the training. data.validation_limit=0 scores them all."
        )
    samples = functools.partial(generate_samples, task, corpus)
    figures = task.balance.figures if task.balance else None
    if not config.reward.functions:
        return RunSetup(task, batches, facts, notes, samples, figures, chats=corpus.has_chats)
    judge, facts["Reward"] = judge_of(task, corpus, validation_sources or own_validation or sources, notes)
    return RunSetup(task, batches, facts, notes, judge.samples, figures, judge=judge, chats=corpus.has_chats)


def _validation_limit(config: LanguageConfig, run: RunFolder | None, num_drawn: int) -> int | None:
    """A run keeps its first choice, so that its losses can be compared. Only a set that we drew is cut short."""
    assert config.steps and config.batch_size
    if config.data.validation_limit is not None:
        return config.data.validation_limit
    if run and run.has_begun():
        return getattr(run.read()[0].data, "validation_limit", None)
    in_proportion = max(_FEWEST_SCORED, config.steps * config.batch_size // 8)
    return in_proportion if in_proportion < num_drawn else None


def _find_sources(data: DataConfig) -> tuple[list[TextSource], list[TextSource]]:
    """Those to train on, and those that the user names to validate on."""
    if data.reading == 1:
        return list(map(v1_files.find_source, data.path)), list(map(v1_files.find_source, data.validation_path))
    return find_sources(data)


def _read_corpus(
    config: LanguageConfig, model: DecoderModel, training: list[TextSource], validation: list[TextSource]
) -> Corpus:
    """Unless told the length, halves it for a small corpus, so that there are sequences to hold out."""

    def read(seq_len: int) -> Corpus:
        return Corpus(config.data, training, validation, model.tokenizer, seq_len, config.seed)

    corpus = read(config.data.seq_len or min(DEFAULT_SEQ_LEN, model.config.max_positions))
    while not config.data.seq_len and corpus.num_sequences < _FEW_SEQUENCES and corpus.seq_len >= 2 * _SHORTEST_SEQ_LEN:
        if any(part.longest_exchange > corpus.seq_len // 2 for part in corpus.parts):
            break
        corpus = read(corpus.seq_len // 2)

    for part in corpus.parts:
        model.check_reads(part.name, part.highest_id)
    return corpus
