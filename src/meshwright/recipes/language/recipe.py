"""Prepares a language-model run: opens the model and the data, and makes every choice left open."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from meshwright.config import DEFAULT_TEMPERATURE, Config, LoraConfig, build_config
from meshwright.data.corpus import Corpus
from meshwright.data.packing import ID_BITS, STARTS, TRAINED, unpack
from meshwright.data.sources import Source, find_source
from meshwright.data.tokenizer import Tokenizer, stored_template
from meshwright.errors import InputError, suggest
from meshwright.files import read_text
from meshwright.formats.hub_export import write_description
from meshwright.infer.engine import Engine
from meshwright.infer.request import Request, Sampling
from meshwright.layers.linear import is_adapter
from meshwright.layers.weights import Arrays, Weight, fill, initialise
from meshwright.recipes.language.loading import load_weights
from meshwright.recipes.language.objective import NextToken
from meshwright.recipes.language.sources import (
    FreshModel,
    HubModel,
    ModelSource,
    blueprint_for,
    digest,
    open_model,
    tokenizer_folder,
)
from meshwright.runtime.sharding import Execution
from meshwright.terminal import abbreviated, counted
from meshwright.training.recipe import HostBatch, Sample

_SEQ_LEN, _SHORTEST_SEQ_LEN, _BATCH_SIZE, _FEW_ROWS = 512, 64, 8, 16
_LORA_TARGETS = ("query", "key", "value", "output", "gate", "up", "down")
_PEFT_NAMES = dict(
    zip(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        _LORA_TARGETS,
        strict=True,
    )
)


class LanguageRecipe:
    def __init__(self, config: Config, scan: bool) -> None:
        """`scan` is the default for `compute.scan`."""
        self._open_model(config)
        sources = [[find_source(name) for name in names] for names in (config.data.path, config.data.validation_path)]
        decoder = self._source.config
        targets = _lora_targets(config.lora, decoder.gated_mlp)
        if (config.data.seq_len or 0) > decoder.max_positions:
            raise InputError(
                f"The sequence length is {config.data.seq_len:,}, "
                f"and the model has {decoder.max_positions:,} positions.",
                f"Use --seq-len {decoder.max_positions} or less.",
            )
        if isinstance(self._source, HubModel) and Path(self._source.reference).is_dir():
            self._source.fingerprint()  # Checks local weights now; a download waits until the data is known to be good.
        self.corpus = corpus = self._read_corpus(config, *sources)
        for part in corpus.parts:
            if part.highest_id >= decoder.vocab_size:
                raise InputError(
                    f"{part.name} holds the token {self.tokenizer.decode([part.highest_id])!r} (id {part.highest_id}), "
                    f"and the model's vocabulary ends at {decoder.vocab_size - 1}.",
                    "Use the tokenizer that the model was made with.",
                )

        batch_size = config.batch_size or min(_BATCH_SIZE, corpus.num_rows)
        steps_an_epoch = corpus.num_rows / batch_size
        steps = config.steps or max(
            1, math.ceil(round((config.epochs or (3 if steps_an_epoch <= 200 else 1)) * steps_an_epoch, 6))
        )
        choices = {
            "batch_size": batch_size,
            "data.seq_len": corpus.seq_len,
            "optimizer.lr": 6e-4 if config.model.path is None else 2e-4 if config.lora.rank else 5e-5,
            "optimizer.warmup_steps": min(2000, steps // 20),
            "lora.alpha": 2 * config.lora.rank or None,
            "compute.scan": scan,
            "validate_every": min(
                1000, max(10, math.ceil(steps / 10), math.ceil(3 * corpus.num_validation_rows / batch_size))
            ),
        }
        given = config.model_dump()
        settled = {key: value for key, value in choices.items() if _look_up(given, key) is None} | {
            "steps": steps,
            "lora.targets": targets,
            "model.path": config.model.path and self._source.reference,
            "model.tokenizer": _from_anywhere(config.model.tokenizer),
            "data.chat_template": _from_anywhere(config.data.chat_template),
            "data.path": [source.reference for source in sources[0]],
            "data.validation_path": [source.reference for source in sources[1]],
        }
        self.config = build_config(given, settled, "The config")
        self.objective = NextToken(blueprint_for(decoder, self.config), corpus.seq_len, self.config)
        self.num_validation_examples = corpus.num_validation_rows
        self.facts = self._facts(config.model.path or "from scratch", steps, batch_size)
        self.notes = [note for part in corpus.parts for note in part.notes()]
        if config.data.validation_fraction and not corpus.num_validation_rows:
            self.notes.append("There is too little data to hold any out for validation.")

    def _open_model(self, config: Config) -> None:
        model = config.model
        pretrained = open_model(model.path) if model.path is not None else None
        self._folder = (
            tokenizer_folder(str(model.tokenizer)) if model.tokenizer or not pretrained else pretrained.folder
        )
        self.tokenizer = Tokenizer(
            self._folder, config.data.chat_template and _read_template(config.data.chat_template)
        )
        self._source: ModelSource = pretrained or FreshModel(
            model.architecture or {}, self.tokenizer, self._folder, config.seed
        )

    def _read_corpus(self, config: Config, training: list[Source], validation: list[Source]) -> Corpus:
        """Unless told the length, halves it for a small corpus, so that there are rows to hold out."""

        def read(seq_len: int) -> Corpus:
            return Corpus(config.data, training, validation, self.tokenizer, seq_len, config.seed)

        corpus = read(config.data.seq_len or min(_SEQ_LEN, self._source.config.max_positions))
        while not config.data.seq_len and corpus.num_rows < _FEW_ROWS and corpus.seq_len >= 2 * _SHORTEST_SEQ_LEN:
            if any(part.longest_exchange > corpus.seq_len // 2 for part in corpus.parts):
                break
            corpus = read(corpus.seq_len // 2)
        return corpus

    def _facts(self, name: str, steps: int, batch_size: int) -> dict[str, str]:
        corpus, config = self.corpus, self.config
        trained = sum(spec.size for spec in self.objective.trained.values())
        frozen = sum(spec.size for name, spec in self.objective.frozen.items() if not name.endswith("int8_scale"))
        method = f"LoRA of rank {config.lora.rank} trains {abbreviated(trained)}" if frozen else "all trained"
        method += " on an int8 base" if config.model.quantize else ""
        return {
            "Model": f"{name}: {self._source.family}, {abbreviated(frozen or trained)} parameters, {method}",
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
        }

    def write_model_files(self, folder: Path) -> None:
        write_description(folder, self._source.values, self._folder, self.tokenizer)

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        adapters = {name: spec for name, spec in weights.items() if is_adapter(name)}
        stored = {name: spec for name, spec in weights.items() if name not in adapters}
        return initialise(adapters, mesh, self.config.seed) | load_weights(self._source, stored, mesh, dtype)

    def training_batch(self, positions: np.ndarray) -> HostBatch:
        return unpack(self.corpus.training_rows(positions))

    def validation_batch(self, positions: np.ndarray) -> HostBatch:
        return unpack(self.corpus.validation_rows(positions))

    def describe(self, positions: range) -> str:
        located = sorted((part.name, row) for part, row in self.corpus.locate(np.array(positions[:16])))
        by_source = itertools.groupby(located, key=lambda each: each[0])
        listed = " and ".join(
            f"packed rows {', '.join(str(row) for _, row in rows)} of {name}" for name, rows in by_source
        )
        return listed + (f" and {len(positions) - 16} more" if len(positions) > 16 else "")

    def samples(self, weights: Arrays, execution: Execution) -> list[Sample]:
        model, max_tokens = fill(self.objective.blueprint, weights), self.config.samples.max_tokens
        prompts = [each for each in self._sample_prompts() if 0 < len(each) < model.config.max_positions]
        if not (prompts and max_tokens):
            return []
        longest = min(max(map(len, prompts)) + max_tokens, model.config.max_positions)
        engine, tokenizer = Engine(model, self.tokenizer, execution, 4, 2 * longest), self.tokenizer
        requests = [Request(each, max_tokens, Sampling(DEFAULT_TEMPERATURE), self.config.seed) for each in prompts]
        return [
            Sample(tokenizer.decode(prompt[1:] if prompt[:1] == tokenizer.prefix else prompt), reply.text)
            for prompt, reply in zip(prompts, engine.complete(requests), strict=True)
        ]

    def _sample_prompts(self) -> list[list[int]]:
        """The user's, or else the openings of two held-out rows: a few words, or all up to the reply."""
        corpus, tokenizer = self.corpus, self.tokenizer
        if self.config.samples.prompts is not None:
            as_chat = corpus.total("chats") > 0
            return [
                tokenizer.encode_chat([{"role": "user", "content": text}]) if as_chat else tokenizer.encode(text)
                for text in self.config.samples.prompts
            ]
        held_out = corpus.validation_rows(np.arange(min(2, corpus.num_validation_rows)))
        prompts = []
        for row in held_out if len(held_out) else corpus.training_rows(np.arange(1)):
            first_target = int(np.flatnonzero(row & TRAINED)[0])
            length = next((index for index in range(1, len(row)) if row[index] & STARTS or not row[index]), len(row))
            prompts.append(
                tuple(
                    (
                        row[: first_target if first_target > 2 else max(first_target, min(8, length // 2))] & ID_BITS
                    ).tolist()
                )
            )
        return [list(prompt) for prompt in dict.fromkeys(prompts)]


def _look_up(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values[part]
    return values


def _from_anywhere(reference: str | None) -> str | None:
    path = Path(reference or "").expanduser()
    return str(path.absolute()) if reference and path.exists() else reference


def _read_template(reference: str) -> str:
    path = Path(reference).expanduser()
    template = (
        read_text(path)
        if path.is_file() or path.suffix.lower() == ".jinja"
        else stored_template(tokenizer_folder(reference))
    )
    if not template:
        raise InputError(f"{reference} has no chat template.", "Name a Jinja file, or an instruction-tuned model.")
    return template


def _lora_targets(lora: LoraConfig, gated_mlp: bool) -> list[str] | None:
    available = [name for name in _LORA_TARGETS if gated_mlp or name != "gate"]
    wanted = [_PEFT_NAMES.get(name.lower(), name.lower()) for name in lora.targets or available]
    for name in wanted:
        if "head" in name or "embed" in name:
            raise InputError(
                f"LoRA cannot adapt {name!r}: where the head and the embedding are tied, merging changes both.",
                "Leave it out of lora.targets, or tune the whole model.",
            )
        if name not in available:
            raise InputError(
                f"lora.targets names {name!r}, and this model has no such layer.", suggest(name, available)
            )
    return [name for name in available if name in wanted] if lora.rank else None
