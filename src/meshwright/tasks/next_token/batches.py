"""Prepares a language-model run: opens the model and the data, and makes every choice left open."""

import math
from pathlib import Path

from meshwright.config import Config, DataConfig, revised
from meshwright.config.load import flattened
from meshwright.data.text.corpus import Corpus
from meshwright.data.text.sources import TRAINING, VALIDATION, Source, find_source
from meshwright.data.v1 import files as v1_files
from meshwright.data.v1 import text as v1_text
from meshwright.errors import InputError
from meshwright.io.files import read_text
from meshwright.io.terminal import counted
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import FreshModel, digest
from meshwright.store.run_folder import TRAINING_SET
from meshwright.store.sources import blueprint_for, open_model, open_tokenizer, tokenizer_folder
from meshwright.tasks.next_token.setup import DecoderRecipe, from_anywhere, lora_targets
from meshwright.tasks.next_token.task import NextToken
from meshwright.text.tokenizer import CHATML, Tokenizer, stored_template

DEFAULT_SEQ_LEN, DEFAULT_BATCH_SIZE = 512, 8
_SHORTEST_SEQ_LEN, _FEW_ROWS = 64, 16


class LanguageRecipe(DecoderRecipe):
    corpus: Corpus

    def __init__(self, config: Config, scan: bool) -> None:
        """`scan` is the default for `compute.scan`."""
        self._open_model(config)
        sources = _find_sources(config.data)
        own_validation = [source.validation for source in sources[0] if source.validation]
        decoder = self._source.config
        targets = lora_targets(config.lora, decoder.gated_mlp)
        check_seq_len(config, decoder)
        self._source.check_local_files()  # A download waits until the data is known to be good.
        self.corpus = corpus = self._read_corpus(config, sources[0], sources[1] or own_validation)
        for part in corpus.parts:
            if part.highest_id >= decoder.vocab_size:
                raise InputError(
                    f"{part.name} holds the token {self.tokenizer.decode([part.highest_id])!r} (id {part.highest_id}), "
                    f"and the model's vocabulary ends at {decoder.vocab_size - 1}.",
                    "Use the tokenizer that the model was made with.",
                )

        batch_size = config.batch_size or min(DEFAULT_BATCH_SIZE, corpus.num_rows)
        steps_an_epoch = corpus.num_rows / batch_size
        steps = config.steps or max(
            1, math.ceil(round((config.epochs or (3 if steps_an_epoch <= 200 else 1)) * steps_an_epoch, 6))
        )
        choices = {
            "batch_size": batch_size,
            "data.seq_len": corpus.seq_len,
            "optimizer.lr": 6e-4 if config.model.path is None else 2e-4 if config.lora.rank else 5e-5,
            "optimizer.warmup_steps": config.optimizer.warmup(steps),
            "lora.alpha": 2 * config.lora.rank or None,
            "compute.scan": scan,
            "validate_every": min(
                1000, max(10, math.ceil(steps / 10), math.ceil(3 * corpus.num_validation_rows / batch_size))
            ),
        }
        given = config.model_dump()
        settled = {key: value for key, value in choices.items() if flattened(given)[key] is None} | {
            "steps": steps,
            "lora.targets": targets,
            "model.path": config.model.path and self._source.reference,
            "model.config": from_anywhere(config.model.config),
            "model.tokenizer": from_anywhere(config.model.tokenizer),
            "data.chat_template": from_anywhere(config.data.chat_template),
            "data.path": [source.reference for source in sources[0]],
            "data.validation_path": [source.reference for source in sources[1]],
        }
        self.config = revised(config, settled)
        self.objective = NextToken(blueprint_for(decoder, self.config), corpus.seq_len, self.config)
        held_out = range(corpus.num_validation_rows)
        self.validation_sets = {"validation_loss": held_out} if held_out else {}
        self.facts = self._facts(config.model.path or "from scratch", steps, batch_size)
        self.notes = self._source.notes + [note for part in corpus.parts for note in part.notes()]
        if config.data.validation_fraction and not corpus.num_validation_rows:
            self.notes.append("There is too little data to hold any out for validation.")

    def _open_model(self, config: Config) -> None:
        model, template = config.model, config.data.chat_template and _read_template(config.data.chat_template)
        if model.path is None:
            if config.lora.rank:
                raise InputError("The config asks for LoRA, which adapts trained weights.", "Give it a model.path.")
            tokenizer_class = v1_text.Tokenizer if config.data.reading == 1 else Tokenizer
            self.tokenizer = tokenizer_class(tokenizer_folder(str(model.tokenizer)), template)
            self._source = FreshModel(model.architecture or {}, self.tokenizer, config.seed)
        else:
            self._source = open_model(model.path, model.config)
            self.tokenizer = open_tokenizer(self._source, model.tokenizer, template)
            if config.data.reading == 1 and self.tokenizer.folder:
                self.tokenizer = v1_text.Tokenizer(self.tokenizer.folder, template)

    def _read_corpus(self, config: Config, training: list[Source], validation: list[Source]) -> Corpus:
        """Unless told the length, halves it for a small corpus, so that there are rows to hold out."""

        def read(seq_len: int) -> Corpus:
            return Corpus(config.data, training, validation, self.tokenizer, seq_len, config.seed)

        corpus = read(config.data.seq_len or min(DEFAULT_SEQ_LEN, self._source.config.max_positions))
        while not config.data.seq_len and corpus.num_rows < _FEW_ROWS and corpus.seq_len >= 2 * _SHORTEST_SEQ_LEN:
            if any(part.longest_exchange > corpus.seq_len // 2 for part in corpus.parts):
                break
            corpus = read(corpus.seq_len // 2)
        return corpus

    def _facts(self, name: str, steps: int, batch_size: int) -> dict[str, str]:
        corpus, config = self.corpus, self.config
        return {
            "Model": f"{name}: {self._source.family}, {self._describe_weights()}",
            "Data": f"{counted(corpus.total('examples'), 'example')}, "
            f"{counted(corpus.total('trained_tokens'), 'target token')}; "
            f"{counted(corpus.num_rows, 'row')} of {corpus.seq_len:,} to train on, "
            f"{corpus.num_validation_rows:,} held out",
            "Schedule": f"{counted(steps, 'step')} of {counted(batch_size, 'row')} "
            f"({steps * batch_size / corpus.num_rows:,.2f} epochs); {config.optimizer.name} at {config.optimizer.lr:g}",
        }

    def origin(self) -> dict[str, str]:
        return {
            "model": self._source.fingerprint(),
            "architecture": digest(self._source.values),
            "data": self.corpus.fingerprint,
            TRAINING_SET: str(self.corpus.num_rows),
        }


def _find_sources(data: DataConfig) -> tuple[list[Source], list[Source]]:
    """Those to train on, and those that the user names to validate on."""
    if data.reading == 1:
        return list(map(v1_files.find_source, data.path)), list(map(v1_files.find_source, data.validation_path))
    with_validation = bool(data.validation_fraction) and not data.validation_path
    training = [find_source(name, TRAINING, data.splits, with_validation) for name in data.path]
    return training, [find_source(name, (*VALIDATION, "all"), data.splits) for name in data.validation_path]


def check_seq_len(config: Config, decoder: DecoderConfig) -> None:
    if (config.data.seq_len or 0) > decoder.max_positions:
        raise InputError(
            f"The sequence length is {config.data.seq_len:,}, and the model has {decoder.max_positions:,} positions.",
            f"Use --seq-len {decoder.max_positions} or less.",
        )


def _read_template(reference: str) -> str:
    path = Path(reference).expanduser()
    if reference.lower() == "chatml" and not path.exists():
        path = CHATML
    template = (
        read_text(path)
        if path.is_file() or path.suffix.lower() == ".jinja"
        else stored_template(tokenizer_folder(reference))
    )
    if not template:
        raise InputError(f"{reference} has no chat template.", "Name a Jinja file, or an instruction-tuned model.")
    return template
