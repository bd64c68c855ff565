"""Fused attention on NVIDIA GPUs, through cuDNN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from meshwright.kernels.attention.plain import Pattern


def obstacle(capability: float, dtype: DTypeLike, head_dim: int, seq_len: int, soft_cap: bool) -> str | None:
    """Why cuDNN cannot run this attention, if it cannot. JAX enforces the same limits while tracing."""
    widest = 256 if capability >= 9 else 128
    if capability < 8:
        return "it needs an Ampere GPU or a later one"
    if dtype != jnp.bfloat16:
        return "it needs bfloat16"
    if head_dim > widest or head_dim % 8:
        return f"on this GPU it needs heads that are a multiple of 8 and at most {widest} wide"
    if seq_len % 2:
        return "it needs an even sequence length"
    return "it cannot soft-cap scores" if soft_cap else None


def keep_forward_pass(primitive: Any, *_: Any, **__: Any) -> bool:
    """A rematerialisation policy. The kernel's residuals are out of reach of `checkpoint_name`."""
    return primitive.name.startswith("dot_product_attention_fwd")


def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    *,
    implementation: str = "cudnn",
) -> Float[Array, "batch seq heads dim"]:
    """`implementation="xla"` runs the same call without a GPU."""
    # This call takes no segment ids, so packing costs a dense mask. The window goes into that mask too.
    index = jnp.arange(query.shape[1])
    mask = pattern.sees(index[None, :, None], index[None, None, :])
    mask &= segments[:, :, None] == segments[:, None, :]
    return jax.nn.dot_product_attention(
        *checkpoint_name((query, key, value), "attention"),
        mask=mask[:, None],
        scale=1.0,
        is_causal=True,
        implementation=implementation,  # type: ignore[call-overload]
    )


def attend_across(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys heads dim"],
    value: Float[Array, "batch keys heads dim"],
    present: Bool[Array, "batch keys"],
    *,
    implementation: str = "cudnn",
) -> Float[Array, "batch queries heads dim"]:
    """Every query sees every key that is present. Those come first, so their number stands in for a mask."""
    key, value = (jnp.pad(each, ((0, 0), (0, -key.shape[1] % 8), (0, 0), (0, 0))) for each in (key, value))
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=1.0,
        query_seq_lengths=jnp.full(len(query), query.shape[1], jnp.int32),
        key_value_seq_lengths=present.sum(1, dtype=jnp.int32),
        implementation=implementation,  # type: ignore[call-overload]
    )
