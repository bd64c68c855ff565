"""Resizes a square table of positions, as transformers does."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_CUBIC = -0.75  # torch's choice. JAX and Pillow have -0.5.


def _cubic_weights(old: int, new: int) -> np.ndarray:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)[None]
    distance = np.abs(taps - centres[:, None])
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), np.where(distance <= 1, near, far))
    return weights


def resized_positions(table: np.ndarray, length: int, num_leading: int) -> np.ndarray:
    """The class token's position stays as it is."""
    old, new = (math.isqrt(each - num_leading) for each in (len(table), length))
    weights = _cubic_weights(old, new)
    grid = np.einsum("ir,jc,rcd->ijd", weights, weights, table[num_leading:].reshape(old, old, -1), optimize=True)
    return np.concatenate([table[:num_leading], grid.reshape(new**2, -1)]).astype(np.float32)


def positions_in_grids(
    table: Float[Array, "places width"], grids: Int[Array, "batch 2"], length: int
) -> Float[Array, "batch length width"]:
    """For images that keep their shape: bilinear and antialiased, to each one's rows and columns."""
    side = math.isqrt(len(table))
    places = np.arange(length, dtype=np.int32)[None] % grids.prod(1, keepdims=True)
    sources = np.arange(side, dtype=np.float32)[None, None]

    def weights(indices: Int[Array, "batch length"], count: Int[Array, "batch 1"]) -> Float[Array, "batch length side"]:
        scale = side / count.astype(jnp.float32)
        centres = (indices.astype(jnp.float32) + 0.5) * scale - 0.5
        tent = jnp.maximum(1 - jnp.abs(sources - centres[..., None]) / jnp.maximum(scale, 1)[..., None], 0)
        return tent / tent.sum(2, keepdims=True)

    rows, columns = jnp.divmod(places, grids[:, 1:])
    both = weights(rows, grids[:, :1])[..., None] * weights(columns, grids[:, 1:])[:, :, None]
    return jnp.einsum("blp,pw->blw", both.reshape(*both.shape[:2], -1), table.astype(jnp.float32), precision="highest")
