"""Prepares a run on preferences."""

import functools
import statistics
from collections.abc import Sequence

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.packing import ID_BITS
from meshwright.data.text.preferences import Judged, PreferenceReader
from meshwright.data.text.records import Records, read_all
from meshwright.data.text.replies import packed_length, prompt_length
from meshwright.data.text.sources import TextSource
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.tasks.next_token.choices import open_decoder, planned_decoder, refuse_settings, with_model_choices
from meshwright.tasks.next_token.replies import shares_prompts
from meshwright.tasks.next_token.samples import NUM_SAMPLES, opening_of, sample_texts
from meshwright.tasks.next_token.task import DEFAULT_BATCH_SIZE
from meshwright.tasks.preference.batches import PreferenceBatches
from meshwright.tasks.preference.task import Preference, preference_task, with_loss
from meshwright.training.batches import NOTHING_HELD_OUT
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_DEFAULT_SEQ_LEN = 1024
_MOST_HELD_OUT = 256
_MOST_IMBALANCE = 2  # Between the weights of KTO's two kinds of reply, all told.


def _with_choices(config: LanguageConfig, model: DecoderModel, scan: bool) -> LanguageConfig:
    config = with_model_choices(Preference.unbalanced(config, model), model.config, scan)
    return revised(config, {"data.seq_len": config.data.seq_len or min(_DEFAULT_SEQ_LEN, model.config.max_positions)})


def abstract(config: LanguageConfig, loader: ModelLoader) -> Preference:
    """At its worst: each example is as long as it may be, and its replies share nothing."""
    model = planned_decoder(config, loader)
    config = with_loss(_with_choices(config, model, scan=True), config.preference.loss or "sigmoid")
    config = revised(config, {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
    assert config.data.seq_len
    return preference_task(model, config, config.data.seq_len * (1 if config.preference.loss == "kto" else 2))


def prepare(config: LanguageConfig, loader: ModelLoader, scan: bool) -> RunSetup:
    name = config.model.path
    model = open_decoder(config, loader)
    config = _with_choices(config, model, scan)
    notes = list(model.notes)
    records = _read(config, model, notes)
    examples = [*records.training, *records.held_out]
    config = _with_loss_for(examples, pinned(config, model, records.sources, records.validation_sources))
    count = len(records.training)
    lr = 5e-5 if config.lora.rank else 2e-6
    config = scheduled(config, count, len(records.held_out), batch_size=DEFAULT_BATCH_SIZE, epochs=1, lr=lr)

    is_kto = config.preference.loss == "kto"
    if is_kto:
        notes += _check_labels(records.training, config)
    lengths = [packed_length(each.sequences, shares_prompts(model) and not is_kto) for each in examples]
    task = preference_task(model, config, _longest_mismatched(examples, config) if is_kto else max(lengths))
    scored = records.held_out[: config.data.validation_limit or None]
    if len(scored) < len(records.held_out):
        notes.append(f"Validation scores the first {len(scored):,} held-out examples; see data.validation_limit.")
    task.fill = statistics.mean(lengths) / task.rows.width
    noun = "labelled example" if is_kto else "pair"
    facts = task.facts(name) | {
        "Data": f"{counted(count, noun)} to train on, {len(records.held_out):,} held out",
        "Schedule": schedule_text(config, count, noun),
    }
    if config.data.validation_fraction and not records.held_out:
        notes.append(NOTHING_HELD_OUT)
    wanted = [each for each in records.held_out or records.training if each.labels[0]][:NUM_SAMPLES]
    openings = [opening_of(each.sequences[0], model.tokenizer) for each in wanted]
    chats = any(each.is_chat for each in examples)
    samples = functools.partial(sample_texts, task, openings, chats)
    return RunSetup(task, PreferenceBatches(task, records, scored), facts, notes, samples, chats=chats)


def _read(config: LanguageConfig, model: DecoderModel, notes: list[str]) -> Records[Judged]:
    data = config.data

    def read(source: TextSource) -> list[Judged]:
        examples = read_all(source, lambda account: PreferenceReader(model.tokenizer, data, account), notes)
        if config.preference.loss == "kto":  # A pair is two replies, each with its label.
            examples = [one for each in examples for one in _unpaired(each)]
        for example in examples:
            model.check_reads(source.name, max(int((each & ID_BITS).max()) for each in example.sequences))
        return [each._replace(place=f"{source.name}, {each.place}") for each in examples]

    def prompt_of(example: Judged) -> bytes:
        return example.sequences[0][: prompt_length(example.sequences[0])].tobytes()

    return Records(data, read, prompt_of, _MOST_HELD_OUT, config.seed)


def _unpaired(example: Judged) -> list[Judged]:
    sides = zip(example.sequences, example.labels, strict=True)
    return [example._replace(sequences=(words,), labels=(label,)) for words, label in sides]


def _with_loss_for(examples: Sequence[Judged], config: LanguageConfig) -> LanguageConfig:
    labelled = next((each for each in examples if len(each.sequences) == 1), None)
    loss = config.preference.loss or ("kto" if labelled else "sigmoid")
    if labelled and (loss != "kto" or any(len(each.sequences) > 1 for each in examples)):
        raise InputError(
            f"{labelled.place} has one reply with a label, and the run would compare pairs of replies.",
            "Add --set preference.loss=kto, which takes both kinds of record.",
        )
    of_others = {"simpo": ["margin"], "kto": ["desirable_weight", "undesirable_weight"]}
    unused = [f"preference.{key}" for other, keys in of_others.items() if other != loss for key in keys]
    refuse_settings(config, f"dpo with the loss {loss}", *unused)
    return with_loss(config, loss)


def _longest_mismatched(examples: Sequence[Judged], config: LanguageConfig) -> int:
    """Any prompt may meet any reply."""
    prompts = [prompt_length(each.sequences[0]) for each in examples]
    replies = [len(each.sequences[0]) - prompt for each, prompt in zip(examples, prompts, strict=True)]
    return min(max(prompts) + max(replies), config.data.seq_len or 0)


def _check_labels(examples: Sequence[Judged], config: LanguageConfig) -> list[str]:
    """Gives any note on their balance."""
    if config.batch_size == 1:
        raise InputError("KTO takes its baseline from the other replies of a batch.", "Give --batch-size 2 or more.")
    num_wanted = sum(each.labels[0] for each in examples)
    wanted = num_wanted * config.preference.desirable_weight
    unwanted = (len(examples) - num_wanted) * config.preference.undesirable_weight
    if max(wanted, unwanted) <= _MOST_IMBALANCE * min(wanted, unwanted):
        return []
    return [
        f"Of {len(examples):,} replies, {num_wanted:,} are wanted. KTO learns best if both kinds weigh about the same "
        "in all, which preference.desirable_weight and preference.undesirable_weight can bring about."
    ]
