"""Fused attention on TPUs. This is the only module that uses Pallas, which is experimental."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from meshwright.kernels.attention.plain import Pattern

_LANES = 128


def obstacle(generation: int, seq_len: int) -> str | None:
    """Why the splash kernel cannot run this attention, if it cannot."""
    if generation < 4:  # Mosaic cannot compile its matrix products for a v3 (AI-Hypercomputer/maxtext#791).
        return "it needs a TPU v4 or a later one"
    if seq_len % _LANES:
        return f"it needs a sequence length that is a multiple of {_LANES}"
    try:
        import jax.experimental.pallas.ops.tpu.splash_attention  # noqa: F401
    except ImportError:
        return "this version of JAX does not have it"
    return None


def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    *,
    interpret: bool,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads dim"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    seq = query.shape[1]
    mask = (
        splash.CausalMask((seq, seq))
        if pattern.window is None
        else splash.LocalMask((seq, seq), window_size=(pattern.window - 1, 0), offset=0)
    )
    return _splash(query, key, value, mask, (segments, segments), pattern.soft_cap, interpret, sinks)


def takes(num_queries: int) -> bool:
    return num_queries % _LANES == 0


def attend_across(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys heads dim"],
    value: Float[Array, "batch keys heads dim"],
    present: Bool[Array, "batch keys"],
    *,
    interpret: bool,
) -> Float[Array, "batch queries heads dim"]:
    """Every query sees every key that is present."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    padding = ((0, 0), (0, -key.shape[1] % _LANES))
    key, value = (jnp.pad(each, (*padding, (0, 0), (0, 0))) for each in (key, value))
    segments = jnp.ones(query.shape[:2], jnp.int32), jnp.pad(present, padding).astype(jnp.int32)
    return _splash(query, key, value, splash.FullMask((query.shape[1], key.shape[1])), segments, None, interpret)


def _splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Any,
    segments: tuple[jax.Array, jax.Array],
    soft_cap: float | None,
    interpret: bool,
    sinks: jax.Array | None = None,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    queries = math.gcd(query.shape[1], 512)
    keys = math.gcd(key.shape[1], 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * query.shape[2]),
        block_sizes=splash.BlockSizes(
            block_q=queries,
            block_kv=keys,
            block_q_dkv=queries,
            block_kv_dkv=keys,
            block_q_dq=queries,
            block_kv_dq=keys,
        ),
        attn_logits_soft_cap=soft_cap,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    heads_first = checkpoint_name([x.swapaxes(1, 2) for x in (query, key, value)], "attention")
    sinks = None if sinks is None else sinks.astype(query.dtype)  # The kernel gives their gradient in that type.
    by_row = jax.vmap(lambda *row: kernel(*row, sinks=sinks))
    return by_row(*heads_first, splash.SegmentIds(*segments)).swapaxes(1, 2)
