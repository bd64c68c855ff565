"""Causal convolutions over a few neighbouring tokens, each channel apart. The last tap is the token's own."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels.attention.paged import Paging


def convolve(
    x: Float[Array, "batch seq channels"], taps: Float[Array, "taps channels"], segments: Int[Array, "batch seq"]
) -> Float[Array, "batch seq channels"]:
    """No token sees past the start of its segment."""
    wide = x.astype(jnp.float32)
    taps = taps.astype(jnp.float32)[::-1, None, None]
    total = wide * taps[0]
    for back in range(1, len(taps)):
        sees = (jnp.roll(segments, back, axis=1) == segments) & (jnp.arange(x.shape[1])[None] >= back)
        total += jnp.where(sees[:, :, None], jnp.roll(wide, back, axis=1), 0) * taps[back]
    return total.astype(x.dtype)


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
