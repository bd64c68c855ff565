"""Causal convolutions over a few neighbouring tokens, each channel apart. The last tap is the token's own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.kernels.attention.blockwise import first_keys
from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.attention.plain import Pattern
from meshwright.parallel.sharding import Execution


def convolve(
    x: Float[Array, "batch seq channels"],
    taps: Float[Array, "taps channels"],
    segments: Int[Array, "batch seq"],
    execution: Execution,
) -> Float[Array, "batch seq channels"]:
    """No token sees past the start of its segment."""
    wide = x.astype(jnp.float32)
    taps = taps.astype(x.dtype).astype(jnp.float32)  # Rounded as any matrix is.
    reaches = jnp.arange(x.shape[1])[None] - first_keys(segments, Pattern(window=len(taps)))
    if execution.native_products:
        return _native(wide.reshape(-1, x.shape[2]), taps, reaches.ravel()).reshape(x.shape).astype(x.dtype)
    total = wide * taps[None, -1:]
    for back in range(1, len(taps)):
        total += jnp.where(reaches[:, :, None] >= back, jnp.roll(wide, back, axis=1), 0) * taps[None, None, -1 - back]
    return total.astype(x.dtype)


@jax.custom_vjp
def _native(x: jax.Array, taps: jax.Array, reaches: jax.Array) -> jax.Array:
    return native.call("taps", x, x, taps, reaches)


_native.defvjp(
    lambda *operands: (_native(*operands), operands),
    lambda operands, d_out: (*native.call("taps_gradients", operands[:2], *operands, d_out), None),
)


def convolve_step(
    x: Float[Array, "tokens channels"],
    taps: Float[Array, "taps channels"],
    recent: Float[Array, "states earlier channels"],
    paging: Paging,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "states earlier channels"]]:
    """For a step of the engine. A state is a sequence's last few inputs."""
    assert paging.spans is not None
    first, count, read, written = paging.spans.T
    num_earlier = recent.shape[1]
    earlier = jnp.where(read[:, None, None] < 0, 0, recent[read])
    inputs = jnp.concatenate([x, earlier.reshape(-1, x.shape[1])])

    # For each token and tap, a row of `inputs`: one of this step, or one from its sequence's state.
    index = jnp.arange(len(x))[:, None] + jnp.arange(-num_earlier, 1)[None]
    offset = index - first[paging.slots][:, None]
    index = jnp.where(offset >= 0, index, len(x) + (paging.slots[:, None] + 1) * num_earlier + offset)
    index = index.clip(0, len(inputs) - 1)
    pairs = zip(index.T, taps.astype(jnp.float32), strict=True)
    total = sum(inputs[rows].astype(jnp.float32) * tap[None] for rows, tap in pairs)

    latest = inputs[index[first + count - 1, 1:]]
    return jnp.astype(total, x.dtype), recent.at[jnp.where(count > 0, written, len(recent))].set(latest, mode="drop")
