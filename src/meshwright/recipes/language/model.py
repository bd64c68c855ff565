"""A language model that is ready to use."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from meshwright.data.chat import read_messages
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError, suggest
from meshwright.infer.decode import continue_text, score
from meshwright.infer.sampling import Sampling
from meshwright.layers.weights import fill, named
from meshwright.models.decoder import Decoder
from meshwright.recipes.language.sources import ModelSource
from meshwright.runtime.devices import Hardware
from meshwright.runtime.mesh import MeshShape, all_shapes, build_mesh, parse_mesh
from meshwright.runtime.sharding import Execution, size_per_device
from meshwright.terminal import memory_size

DEFAULT_TEMPERATURE = 0.7

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    """What follows the prompt, without the token that stopped it. `logprobs` are before temperature."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


def complete(
    model: Decoder,
    tokenizer: Tokenizer,
    execution: Execution,
    prompt: Sequence[int],
    max_tokens: int,
    sampling: Sampling,
    seed: int | None,
) -> Generation:
    room = min(max_tokens, model.config.max_positions - len(prompt))
    drawn = continue_text(
        model,
        prompt,
        execution,
        max_tokens=room,
        sampling=sampling,
        seed=seed,
        num_spelled=tokenizer.vocab_size,
    )
    kept = list(itertools.takewhile(lambda each: each[0] not in tokenizer.stop_ids, drawn))
    tokens = [token for token, _ in kept]
    text = tokenizer.decode(tokens, after=prompt[-8:])
    return Generation(text, tokens, [logprob for _, logprob in kept], "stop" if len(kept) < room else "length")


class LanguageModel:
    """Made by `meshwright.load`. A prompt is text, token ids, or a list of chat messages."""

    def __init__(self, source: ModelSource, hardware: Hardware, mesh: str | None, dtype: str | None) -> None:
        dtype = (dtype or hardware.fastest_dtype).lower()
        if dtype not in ("float32", "bfloat16"):
            raise InputError(f"A model cannot compute in {dtype!r}.", suggest(dtype, ["float32", "bfloat16"]))
        self._source, self._tokenizer = source, Tokenizer(source.folder)
        self._blueprint = Decoder.blueprint(source.config)
        shape = parse_mesh(mesh, len(hardware.devices)) if mesh else self._smallest_mesh(hardware, dtype)
        self._execution = Execution(
            build_mesh(shape, hardware.devices[: shape.num_devices]), jnp.dtype(dtype), hardware.platform
        )
        self._model: Decoder | None = None

    def _smallest_mesh(self, hardware: Hardware, dtype: str) -> MeshShape:
        """One device if the weights fit on it; otherwise all, by tensor parallelism where that divides."""
        specs, sizes = named(self._blueprint).values(), []
        for shape in [MeshShape(), *reversed(all_shapes(len(hardware.devices)))]:
            sizes.append(jnp.dtype(dtype).itemsize * sum(size_per_device(spec.axes, shape._asdict()) for spec in specs))
            if sizes[-1] <= 0.9 * hardware.bytes_per_device:
                return shape
        raise InputError(
            f"The weights take {memory_size(min(sizes))} a device in {dtype}, "
            f"and there is room for {memory_size(hardware.bytes_per_device)}.",
            "Use --dtype bfloat16, a smaller model, or more devices.",
        )

    def _loaded(self) -> Decoder:
        """Weights are read at first use, so that a bad prompt is refused at once."""
        if self._model is None:
            weights = self._source.load(named(self._blueprint), self._execution.mesh, self._execution.dtype)
            self._model = fill(self._blueprint, weights)
        return self._model

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model sees for this prompt."""
        config, tokenizer = self._source.config, self._tokenizer
        given: Any = prompt
        try:
            if isinstance(prompt, str):
                prompt.encode()
                ids = tokenizer.encode(prompt) or [tokenizer.eos if tokenizer.bos is None else tokenizer.bos]
            elif len(given) and isinstance(given[0], Mapping):
                messages = read_messages(list(given))
                "".join(each["content"] for each in messages).encode()
                ids = tokenizer.encode_chat(messages)
            else:
                ids = [int(each) for each in given]
        except UnicodeEncodeError as error:
            raise InputError("The prompt is not UTF-8 text.", "Check the terminal's encoding.") from error
        if not 0 < len(ids) <= config.max_positions:
            raise InputError(
                f"The prompt has {len(ids):,} tokens.",
                f"Give 1 to {config.max_positions:,}, the model's context.",
            )
        if outside := [each for each in ids if not 0 <= each < config.vocab_size]:
            raise InputError(
                f"The prompt holds the token id {outside[0]}.",
                f"This model's ids run from 0 to {config.vocab_size - 1}.",
            )
        return ids

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 64,
        temperature: float = DEFAULT_TEMPERATURE,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Generation:
        """Continues the prompt until a stop token, `max_tokens`, or the end of the model's context."""
        sampling, ids = Sampling(temperature, top_k, top_p), self.encode(prompt)
        if max_tokens < 0 or (seed or 0) < 0:
            raise InputError("max-tokens and seed cannot be negative.", "Give 0 or more.")
        return complete(self._loaded(), self._tokenizer, self._execution, ids, max_tokens, sampling, seed)

    def logprobs(self, prompt: Prompt) -> np.ndarray:
        """Row `i` holds the log-probability of each token of the vocabulary after `encode(prompt)[: i + 1]`."""
        ids = self.encode(prompt)
        return score(self._loaded(), ids, self._execution)
