"""Attention as its definition reads. The other kernels are tested against this one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels.relative import DistanceBias, at_distances

HIDDEN_SCORE = -1e30


@dataclass(frozen=True)
class Pattern:
    window: int | None = None  # Keys that a query sees, its own included.
    soft_cap: float | None = None

    def sees(self, query_index: jax.Array, key_index: jax.Array) -> jax.Array:
        causal = key_index <= query_index
        return causal if self.window is None else causal & (key_index > query_index - self.window)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    bias: DistanceBias | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads dim"]:
    index = jnp.arange(query.shape[1])
    visible = pattern.sees(index[None, :, None], index[None, None, :])
    visible &= segments[:, :, None] == segments[:, None, :]
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, query.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
    scores = soft_cap(scores, pattern.soft_cap)
    if bias is not None:
        scores += at_distances(bias, index[:, None] - index[None]).reshape(1, *scores.shape[1:])
    scores = jnp.where(visible[:, None, None], scores, HIDDEN_SCORE)
    if sinks is not None:
        extra = jnp.broadcast_to(sinks.reshape(1, *scores.shape[1:3], 1, 1), (*scores.shape[:-1], 1))
        scores = jnp.concatenate([scores, extra], axis=-1)
    weights = jax.nn.softmax(scores)[..., : len(index)]
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(value.dtype), value).reshape(query.shape)
