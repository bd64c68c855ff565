"""Runs a decoder on one text: token by token with a key-value cache, or all at once to score it."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import MeshwrightError
from meshwright.infer.sampling import Sampling
from meshwright.models.decoder import Cache, Decoder
from meshwright.runtime.sharding import Axis, Execution

_PREFILL_TOKENS = 32
_MIN_CAPACITY = 256


def _logprobs(model: Decoder, hidden: jax.Array, execution: Execution) -> jax.Array:
    return jax.nn.log_softmax(model.head.logits(hidden, execution))[0, :, : model.config.vocab_size]


@functools.partial(jax.jit, static_argnames="execution")
def _score(model: Decoder, tokens: jax.Array, execution: Execution) -> jax.Array:
    with execution.precision():
        return _logprobs(model, model(tokens, execution)[0], execution)


def score(model: Decoder, tokens: Sequence[int], execution: Execution) -> np.ndarray:
    """After each token, the log-probability of every token that could follow."""
    # Padding to a power of two bounds the number of compiles, and no earlier token can see it.
    padded = np.zeros((1, max(16, 1 << (len(tokens) - 1).bit_length())), np.int32)
    padded[0, : len(tokens)] = tokens
    return jax.device_get(_score(model, jax.device_put(padded, execution.sharding()), execution))[: len(tokens)]


@functools.partial(jax.jit, static_argnames="execution", donate_argnames="caches")
def _advance(
    model: Decoder, tokens: jax.Array, positions: jax.Array, caches: Sequence[Cache], execution: Execution
) -> tuple[jax.Array, Sequence[Cache] | None]:
    with execution.precision():
        hidden, updated = model(tokens, execution, positions=positions, caches=caches)
        placed = jax.lax.with_sharding_constraint(updated, _cache_sharding(model, execution))
        return _logprobs(model, hidden[:, -1:], execution)[0], placed


def _cache_sharding(model: Decoder, execution: Execution) -> jax.sharding.NamedSharding:
    return execution.sharding(Axis("batch", 1), Axis("capacity", 1), Axis("heads", model.config.num_kv_heads))


def continue_text(
    model: Decoder,
    prompt: Sequence[int],
    execution: Execution,
    *,
    max_tokens: int,
    sampling: Sampling,
    seed: int | None,
    num_spelled: int,
) -> Iterator[tuple[int, float]]:
    """New tokens, with their log-probabilities before any filter. Ids from `num_spelled` on have no text."""
    config, random = model.config, np.random.default_rng(seed)
    capacity = max(_MIN_CAPACITY, 1 << (len(prompt) + max_tokens - 1).bit_length())
    shape, sharding = (1, capacity, config.num_kv_heads, config.head_dim), _cache_sharding(model, execution)
    caches = [
        Cache(
            *(
                jax.device_put(np.zeros(shape, jnp.dtype(execution.dtype)), sharding, may_alias=False)
                for _ in Cache._fields
            )
        )
        for _ in config.layers
    ]
    tokens, num_fed = list(prompt), 0
    while len(tokens) < len(prompt) + max_tokens:
        stop = num_fed + (_PREFILL_TOKENS if len(tokens) - num_fed >= _PREFILL_TOKENS else 1)
        inputs = (np.array([tokens[num_fed:stop]], np.int32), np.arange(num_fed, stop, dtype=np.int32)[None])
        next_logprobs, caches = _advance(model, *jax.device_put(inputs, execution.sharding()), caches, execution)
        num_fed = stop
        if num_fed == len(tokens):
            logprobs = jax.device_get(next_logprobs)
            if np.isnan(logprobs).any():
                raise MeshwrightError(
                    "The model's output is not finite.", "Its weights are damaged; fetch or train them again."
                )
            tokens.append(sampling.draw(logprobs[:num_spelled], random))
            yield tokens[-1], float(logprobs[tokens[-1]])
