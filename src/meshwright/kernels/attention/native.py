"""Blockwise attention on a CPU, by `native/attention.h`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.kernels.attention.blockwise import first_keys
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.attention.sinks import sink_gradients, with_sinks


def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads dim"]:
    return _attend(query, key, value, first_keys(segments, pattern), sinks, pattern.soft_cap or 0.0, True)


def attend_unpacked(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq heads dim"],
    value: Float[Array, "batch seq heads dim"],
    causal: bool,
) -> Float[Array, "batch seq heads dim"]:
    """Each row is one sequence."""
    return _attend(query, key, value, jnp.zeros(query.shape[:2], jnp.int32), None, 0.0, causal)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array, sinks: Any, soft_cap: float, causal: bool
) -> jax.Array:
    return _forward(query, key, value, first, sinks, soft_cap, causal)[0]


def _widened(*arrays: jax.Array) -> list[jax.Array]:
    return [each.astype(jnp.float32) for each in arrays]


def _forward(
    query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array, sinks: Any, soft_cap: float, causal: bool
) -> tuple[jax.Array, tuple]:
    batch, seq, num_heads, _ = query.shape
    query, key, value = checkpoint_name((query, key, value), "attention")
    results = (
        jax.ShapeDtypeStruct(query.shape, jnp.float32),
        jax.ShapeDtypeStruct((batch, num_heads, seq), jnp.float32),
    )
    out, log_sums = native.call(
        "attention", results, *_widened(query, key, value), first, soft_cap=np.float32(soft_cap), causal=causal
    )
    if sinks is not None:
        out, widened = with_sinks(out, log_sums.mT[..., None], sinks[None, None, :, None])
        log_sums = widened[..., 0].mT
    out, log_sums = checkpoint_name((out.astype(query.dtype), log_sums), "attention")
    return out, (query, key, value, first, sinks, out, log_sums)


def _backward(soft_cap: float, causal: bool, saved: tuple, d_out: jax.Array) -> tuple:
    query, key, value, first, sinks, out, log_sums = saved
    by_query_head = jax.ShapeDtypeStruct(query.shape, jnp.float32)
    d_query, *shared = native.call(
        "attention_gradients",
        [by_query_head] * 3,
        *_widened(query, key, value),
        first,
        *_widened(out, log_sums, d_out),
        soft_cap=np.float32(soft_cap),
        causal=causal,
    )
    # As additions of slices, which XLA fuses with what follows.
    d_key, d_value = (sum(jnp.unstack(each.reshape(*key.shape[:3], -1, key.shape[3]), axis=3)) for each in shared)
    d_sinks = None
    if sinks is not None:
        d_sinks = sink_gradients(out, log_sums.mT[..., None], sinks[None, None, :, None], d_out).sum((0, 1, 3))
    return *(jnp.astype(each, query.dtype) for each in (d_query, d_key, d_value)), None, d_sinks


_attend.defvjp(_forward, _backward)
