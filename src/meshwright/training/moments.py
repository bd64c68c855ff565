"""Keeps an optimiser's moments in 16 or 8 bits between steps.

A step changes Adam's second moment by a thousandth, which rounding to the nearest would undo. So each value is rounded
up or down at random, to be right on average. The randomness follows from the step and the value's place, so a resumed
run, or one on another mesh, draws the same.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.nn.weights import Arrays, Weight
from meshwright.parallel.sharding import Axis

_LONGEST_BLOCK = 128
_SHORTEST_BLOCK = 8
_TINY = 1e-30


def _block_length(spec: Weight) -> int:
    """In 8 bits, so many neighbours share a scale."""
    return math.gcd(spec.shape[-1], _LONGEST_BLOCK)


def stored_as(moments: Mapping[str, Weight], spec: Weight, dtype: str) -> dict[str, Weight]:
    """The arrays that hold one weight's moments. Those of a vector are too small to be worth narrowing."""
    if dtype == "float32" or not spec.is_matrix:
        return dict(moments)
    if dtype == "bfloat16" or _block_length(spec) < _SHORTEST_BLOCK:
        return dict.fromkeys(moments, Weight(spec.axes, dtype="bfloat16"))
    blocks = Axis(spec.axes[-1].name, spec.shape[-1] // _block_length(spec))
    return {
        **{field: Weight(spec.axes, dtype="uint8" if field == "nu" else "int8") for field in moments},
        **{f"{field}_scale": Weight((*spec.axes[:-1], blocks)) for field in moments},
    }


def widened(stored: Arrays) -> Arrays:
    if "mu_scale" not in stored:
        return {field: each.astype(jnp.float32) for field, each in stored.items()}
    mu = _scaled(stored["mu"].astype(jnp.float32) / 127, stored["mu_scale"])
    if "nu" not in stored:
        return {"mu": mu}
    nu = _scaled(_level(stored["nu"].astype(jnp.float32)), stored["nu_scale"])
    return {"mu": mu * jnp.sqrt(nu), "nu": nu}


def narrowed(moments: Arrays, like: Arrays, step: jax.Array) -> Arrays:
    """The inverse of `widened`, in the form of the arrays that it was given."""
    if all(each.dtype == jnp.float32 for each in like.values()):
        return moments
    noise = {field: _noise(each.shape, 2 * step + int(field == "nu")) for field, each in moments.items()}
    if "mu_scale" not in like:
        return {field: _to_bfloat16(each, noise[field]) for field, each in moments.items()}

    num_blocks = like["mu_scale"].shape[-1]
    uniform = {field: each.astype(jnp.float32) / 2**16 for field, each in noise.items()}
    stored = {}
    mu = moments["mu"]
    if "nu" in moments:
        # The second moment spans many orders of magnitude, so its levels are eighth powers. The first is kept as a
        # multiple of the second's root: that is the update, which then has the same small error for every weight.
        shares, scale = _in_blocks(moments["nu"], num_blocks)
        below = jnp.floor(255 * jnp.sqrt(jnp.sqrt(jnp.sqrt(shares))))
        goes_up = shares > _level(below) + uniform["nu"] * (_level(below + 1) - _level(below))
        levels = (below + goes_up.astype(jnp.float32)).clip(0, 255)
        stored = {"nu": levels.astype(jnp.uint8), "nu_scale": scale}
        root = jnp.sqrt(_scaled(_level(levels), scale))
        mu = jnp.where(root > 0, mu / jnp.maximum(root, _TINY), 0)
    shares, scale = _in_blocks(mu, num_blocks)
    return stored | {"mu": jnp.floor(127 * shares + uniform["mu"]).clip(-127, 127).astype(jnp.int8), "mu_scale": scale}


def _level(number: jax.Array) -> jax.Array:
    return (number / 255) ** 8


def _in_blocks(values: jax.Array, num_blocks: int) -> tuple[jax.Array, jax.Array]:
    """Each value as a share of its block's largest, and those."""
    blocks = values.reshape(*values.shape[:-1], num_blocks, -1)
    largest = jnp.abs(blocks).max(-1)
    return (blocks / jnp.maximum(largest, _TINY)[..., None]).reshape(values.shape), largest


def _scaled(shares: jax.Array, scales: jax.Array) -> jax.Array:
    return (shares.reshape(*scales.shape, -1) * scales[..., None]).reshape(shares.shape)


def _to_bfloat16(values: jax.Array, noise: jax.Array) -> jax.Array:
    upper = (jax.lax.bitcast_convert_type(values, jnp.uint32) + noise) >> 16
    return jax.lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Sixteen random bits for each place. Unlike Threefry, these few products fuse with the update."""
    bits = jnp.broadcast_to(seed.astype(jnp.uint32) * np.uint32(0x9E3779B9), shape)
    for axis in range(len(shape)):
        bits += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return bits >> 16
