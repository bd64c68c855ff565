"""Fused attention on TPUs. This is the only module that uses Pallas, which is experimental."""

import math

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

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
) -> Float[Array, "batch seq heads dim"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, seq, num_heads, _ = query.shape
    mask = (
        splash.CausalMask((seq, seq))
        if pattern.window is None
        else splash.LocalMask((seq, seq), window_size=(pattern.window - 1, 0), offset=0)
    )
    block = math.gcd(seq, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * num_heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        attn_logits_soft_cap=pattern.soft_cap,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    heads_first = checkpoint_name([x.swapaxes(1, 2) for x in (query, key, value)], "attention")
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments, segments)).swapaxes(1, 2)
