"""What every recipe that trains the decoder shares: its weights, batches and samples."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jax.sharding import Mesh

from meshwright.config import DEFAULT_TEMPERATURE, Config, LoraConfig
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED, unpack
from meshwright.engine.engine import Engine
from meshwright.engine.request import Request, Sampling
from meshwright.errors import InputError, suggest
from meshwright.io.terminal import abbreviated
from meshwright.models.decoder.family import ModelSource
from meshwright.models.decoder.hub_export import write_description
from meshwright.models.decoder.loading import load_weights
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, Weight, fill, initialise
from meshwright.parallel.sharding import Execution
from meshwright.tasks.next_token.task import NextToken
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.optimizer import learning_rate
from meshwright.training.task import Exhibit, HostBatch, Record, Sample

_LORA_TARGETS = ("query", "key", "value", "output", "gate", "up", "down")
_PEFT_NAMES = dict(
    zip(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        _LORA_TARGETS,
        strict=True,
    )
)


class Rows(Protocol):
    num_validation_rows: int

    @property
    def has_chats(self) -> bool: ...

    def locate(self, positions: np.ndarray) -> Sequence[tuple[Any, int]]:
        """For each position a source, which has a `name`, and its row."""

    def training_rows(self, positions: np.ndarray) -> np.ndarray: ...

    def validation_rows(self, positions: np.ndarray) -> np.ndarray: ...


class DecoderRecipe:
    config: Config
    objective: NextToken
    tokenizer: Tokenizer
    corpus: Rows
    validation_sets: Mapping[str, range]
    adjustable: tuple[str, ...] = ()
    facts: dict[str, str]
    notes: list[str]
    _source: ModelSource

    def _describe_weights(self) -> str:
        trained = sum(spec.size for spec in self.objective.trained.values())
        frozen = sum(spec.size for name, spec in self.objective.frozen.items() if not name.endswith("int8_scale"))
        method = f"LoRA of rank {self.config.lora.rank} trains {abbreviated(trained)}" if frozen else "all trained"
        method += " on an int8 base" if self.config.model.quantize else ""
        return f"{abbreviated(frozen or trained)} parameters, {method}"

    def load_moments(self, moments: Mapping[str, Weight], mesh: Mesh) -> Arrays | None:
        return None

    def learning_rate(self, done: int) -> float:
        return learning_rate(self.config.optimizer, done, self.config.steps or 0)

    def meter(self, history: Iterable[Record]) -> Callable[[Record], Record]:
        return lambda record: record

    def write_model_files(self, folder: Path) -> None:
        write_description(folder, self._source.values, self.tokenizer)

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        adapters = {name: spec for name, spec in weights.items() if is_adapter(name)}
        stored = {name: spec for name, spec in weights.items() if name not in adapters}
        loaded = load_weights(self._source, stored, mesh, dtype) if stored else {}
        return initialise(adapters, mesh, self.config.seed) | loaded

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

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        return []

    def _encode_chat(self, text: str) -> list[int]:
        """With the system prompt and the variables that training has."""
        data = self.config.data
        opening = [{"role": "system", "content": data.system}] if data.system else []
        messages = [*opening, {"role": "user", "content": text}]
        return self.tokenizer.encode_chat(messages, data.chat_template_kwargs, data.allow_special_tokens)

    def _sample_prompts(self) -> list[list[int]]:
        """The user's, or else the openings of two held-out rows: a few words, or all up to the reply."""
        corpus, tokenizer = self.corpus, self.tokenizer
        if self.config.samples.prompts is not None:
            return list(map(self._encode_chat if corpus.has_chats else tokenizer.encode, self.config.samples.prompts))
        held_out = corpus.validation_rows(np.arange(min(2, corpus.num_validation_rows)))
        prompts = []
        for row in (
            held_out
            if len(held_out)
            else corpus.training_rows(np.array([self.config.start.step * (self.config.batch_size or 0)]))
        ):
            first_target = int(np.flatnonzero(row & TRAINED)[0])
            length = next((index for index in range(1, len(row)) if row[index] & STARTS or not row[index]), len(row))
            end = first_target if first_target > 2 else max(first_target, min(8, length // 2))
            prompts.append(tuple((row[:end] & ID_BITS).tolist()))
        return [list(prompt) for prompt in dict.fromkeys(prompts)]


def from_anywhere(reference: str | None) -> str | None:
    path = Path(reference or "").expanduser()
    return str(path.absolute()) if reference and path.exists() else reference


def lora_targets(lora: LoraConfig, gated_mlp: bool) -> list[str] | None:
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
