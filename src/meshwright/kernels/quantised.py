"""Weights in 8 or 4 bits. Each group of 32 neighbouring inputs has a bfloat16 scale. Two 4-bit steps share a byte.

A LoRA run on an int4 base stores only its adapters, and rounds the base again. So that rounding must not change.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

GROUP = 32
# A group's largest weight is tried at these shares of the last step. Past 1, it is clipped.
_REACHES = {8: (1.0, 0.992, 0.984, 0.976), 4: (0.88, 0.94, 1.0, 1.06)}


_in_bfloat16 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)


def whole_groups(x: jax.Array) -> jax.Array:
    """Pads the last axis with zeros."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % GROUP)])


@functools.partial(jax.jit, static_argnames="bits")
def quantise(
    matrix: Float[Array, "*outputs inputs"], bits: int
) -> tuple[Int8[Array, "*outputs bytes"], Float[Array, "*outputs groups"]]:
    """The steps and their scales.

    A scale may be negative, so that the largest weight can have the one step that only negative numbers have. Of a few
    scales, the one with the least error is kept. Large weights count for more in that, as they do in the model.
    """
    groups = whole_groups(matrix).astype(jnp.float32).reshape(*matrix.shape[:-1], -1, GROUP)
    lowest = -(2 ** (bits - 1))
    high = groups.max(-1, keepdims=True)
    low = groups.min(-1, keepdims=True)
    largest = jnp.where(high > -low, high, jnp.minimum(low, -1e-20))
    shares = groups / largest
    importance = jnp.square(shares)

    def fitted(reach: float) -> tuple[jax.Array, jax.Array]:
        """A scale, and its error."""
        scale = _in_bfloat16(largest / (lowest * reach))
        steps = jnp.round(shares * (largest / scale)).clip(lowest, -lowest - 1)
        if bits == 4:  # By least squares. At 8 bits, that would move the scale by less than bfloat16 can tell.
            agreement = (importance * steps * shares).sum(-1, keepdims=True)
            length = (importance * steps * steps).sum(-1, keepdims=True)
            scale = _in_bfloat16(largest * agreement / jnp.maximum(length, 1.0))
        return scale, (importance * jnp.square(steps * (scale / largest) - shares)).sum(-1, keepdims=True)

    scales, least = fitted(_REACHES[bits][0])
    for reach in _REACHES[bits][1:]:
        scale, error = fitted(reach)
        scales = jnp.where(error < least, scale, scales)
        least = jnp.minimum(error, least)
    steps = jnp.round(groups / jnp.where(scales == 0, 1.0, scales)).clip(lowest, -lowest - 1)
    steps = steps.astype(jnp.int8).reshape(*matrix.shape[:-1], -1)
    if bits == 4:
        steps = (steps[..., 0::2] & 15) | (steps[..., 1::2] << 4)
    return steps, scales[..., 0].astype(jnp.bfloat16)


def _grouped(steps: jax.Array, scales: jax.Array, bits: int) -> jax.Array:
    if bits == 4:
        steps = jnp.stack([(steps << 4) >> 4, steps >> 4], axis=-1)
    return steps.reshape(*scales.shape, GROUP)


def times_in_integers(
    rows: Float[Array, "rows inputs"], steps: jax.Array, scales: jax.Array, bits: int
) -> Float[Array, "rows outputs"]:
    """For one row on a CPU, where widening the matrix would cost more than the product.

    XLA multiplies int8 only by int8. Activations have outliers that 8 bits cannot hold, so each is written as two
    digits, which keep 15 bits.
    """
    rows = whole_groups(rows.astype(jnp.float32))
    unit = jnp.maximum(jnp.abs(rows).max(-1, keepdims=True), 1e-30) / 127
    high = jnp.round(rows / unit)
    digits = jnp.concatenate([high, jnp.round((rows / unit - high) * 254)]).astype(jnp.int8)
    digits = digits.reshape(len(digits), -1, GROUP)
    sums = jnp.einsum("rgi,ogi->gro", digits, _grouped(steps, scales, bits), preferred_element_type=jnp.int32)
    upper, lower = jnp.split((sums.astype(jnp.float32) * scales.T.astype(jnp.float32)[:, None]).sum(0), 2)
    return (upper + lower / 254) * unit


def restored(steps: Int8[Array, "*outputs bytes"], scales: Float[Array, "*outputs groups"], bits: int) -> jax.Array:
    """The weights in float32, in whole groups."""
    groups = _grouped(steps, scales, bits).astype(jnp.float32) * scales.astype(jnp.float32)[..., None]
    return groups.reshape(*scales.shape[:-1], -1)
