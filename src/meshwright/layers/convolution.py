"""Convolutions and pools over square pictures, whose places are listed row by row."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Places = Float[Array, "batch places features"]


def as_grid(x: Places) -> Float[Array, "batch side side features"]:
    side = math.isqrt(x.shape[1])
    return x.reshape(len(x), side, side, -1)


def as_places(x: Float[Array, "batch side side features"]) -> Places:
    return x.reshape(len(x), -1, x.shape[-1])


def halve(x: Places, how: Literal["max", "average", "skip"]) -> Places:
    grid = as_grid(x)
    if how == "skip":
        return as_places(grid[:, ::2, ::2])
    half = grid.shape[1] // 2
    windows = grid.reshape(len(x), half, 2, half, 2, -1)
    return as_places(windows.max((2, 4)) if how == "max" else windows.mean((2, 4)))


def convolve(x: Places, kernel: Float[Array, "3 3 inputs outputs"], stride: int, groups: int = 1) -> Places:
    """Pads by one on both sides, as torch does. At a stride of 2, `SAME` would pad only one."""
    return as_places(
        jax.lax.conv_general_dilated(
            as_grid(x),
            kernel.astype(x.dtype),
            (stride, stride),
            ((1, 1), (1, 1)),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
    )


@jax.named_scope("depthwise")
def depthwise(x: Places, kernel: Float[Array, "3 3 features"], stride: int, platform: str) -> Places:
    if platform != "cpu":
        return convolve(x, kernel[:, :, None], stride, x.shape[-1])
    grid = as_grid(x)
    side, padded = grid.shape[1], jnp.pad(grid, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return as_places(
        sum(
            padded[:, i : i + side : stride, j : j + side : stride] * kernel[i, j].astype(x.dtype)[None, None, None]
            for i in range(3)
            for j in range(3)
        )
    )
