"""Convolutions and pools over square images, whose places are listed row by row."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.parallel.sharding import Axis

TAPS = (Axis("taps", 3), Axis("taps", 3))  # The first two axes of a kernel.
Places = Float[Array, "batch places features"]
Grid = Float[Array, "batch side side features"]
# The same after a layer that may change the resolution or the width.
NewPlaces = Float[Array, "batch new_places new_features"]
NewGrid = Float[Array, "batch new_side new_side new_features"]


def as_grid(x: Places) -> Grid:
    side = math.isqrt(x.shape[1])
    return x.reshape(len(x), side, side, -1)


def as_places(x: Grid) -> Places:
    return x.reshape(len(x), -1, x.shape[-1])


def halve(x: Places, how: Literal["max", "average", "skip"]) -> NewPlaces:
    grid = as_grid(x)
    if how == "skip":
        return as_places(grid[:, ::2, ::2])
    half = grid.shape[1] // 2
    windows = grid.reshape(len(x), half, 2, half, 2, -1)
    return as_places(_larger(_larger(windows, 4), 2) if how == "max" else windows.mean((2, 4)))


def _larger(pairs: jax.Array, axis: int) -> jax.Array:
    """The gradient of `max` counts the inputs that equal its output, and is NaN where XLA rounds them anew."""
    first, second = jnp.unstack(pairs, axis=axis)
    return jnp.where(first >= second, first, second)


def convolve(x: Places, kernel: Float[Array, "3 3 inputs outputs"], stride: int, platform: str) -> NewPlaces:
    grid = as_grid(x)
    kernel = kernel.astype(x.dtype)
    if platform != "cpu":
        return as_places(_xla(grid, kernel, stride))
    return as_places(_dense(grid, kernel) if stride == 1 else _strided(grid, kernel, stride))


def convolve_from_corner(x: Places, kernel: Float[Array, "3 3 inputs outputs"], platform: str) -> NewPlaces:
    """At a stride of 2, with padding only below and on the right, as TensorFlow's `SAME` has it."""
    mirrored = convolve(x[:, ::-1], kernel[::-1, ::-1], 2, platform)
    return mirrored[:, ::-1]


@jax.named_scope("depthwise")
def depthwise(x: Places, kernel: Float[Array, "3 3 features"], stride: int, platform: str) -> NewPlaces:
    grid = as_grid(x)
    kernel = kernel.astype(x.dtype)
    if platform == "cpu":
        return as_places(_depthwise(grid, kernel, stride))
    return as_places(_xla(grid, kernel[:, :, None], stride, x.shape[-1]))


def _xla(x: Grid, kernel: jax.Array, stride: int = 1, groups: int = 1) -> NewGrid:
    """Pads by one on both sides, as torch does. At a stride of 2, `SAME` would pad only one."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), ((1, 1), (1, 1)), dimension_numbers=layout, feature_group_count=groups
    )


# On a CPU, XLA's depthwise convolution and all its kernel gradients are slow, so those are written out below.
# The gradients go row by row: what they copy then stays in the cache, and the batch may be sharded.


def _padded(x: Grid, stride: int = 1) -> NewGrid:
    around = (1, stride, stride - 1)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), around, around, (0, 0, 0)))


def _strided(x: Grid, kernel: Float[Array, "3 3 inputs outputs"], stride: int) -> NewGrid:
    """One product with all nine taps side by side, which at a stride of 2 take only 9/4 of the input's memory."""
    side = x.shape[1]
    padded = jax.lax.optimization_barrier(_padded(x))
    taps = [padded[:, i : i + side : stride, j : j + side : stride] for i in range(3) for j in range(3)]
    return jnp.concatenate(taps, 3) @ kernel.reshape(-1, kernel.shape[3])


def _slide(padded: Grid, kernel: Float[Array, "3 3 features"], stride: int) -> NewGrid:
    side = padded.shape[1] - 2
    padded = jax.lax.optimization_barrier(padded)  # Or else what made it is computed again for each tap.
    taps = (
        padded[:, i : i + side : stride, j : j + side : stride] * kernel[None, None, None, i, j]
        for i in range(3)
        for j in range(3)
    )
    return functools.reduce(jnp.add, taps)


def _over_rows(term: Callable[[jax.Array, list[jax.Array]], jax.Array], x: Grid, padded: NewGrid) -> jax.Array:
    """Sums `term(a row of x, what each tap makes of it in the padded output)`."""
    side = x.shape[1]

    def of_row(index: Any) -> jax.Array:
        rows = [jax.lax.dynamic_index_in_dim(padded, index + i, 1, keepdims=False) for i in (2, 1, 0)]
        own = jax.lax.dynamic_index_in_dim(x, index, 1, keepdims=False)
        return term(own, [row[:, j : j + side] for row in rows for j in (2, 1, 0)])

    zeros = jnp.zeros_like(jax.eval_shape(of_row, 0))
    return jax.lax.fori_loop(0, side, lambda index, total: total + of_row(index), zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _depthwise(x: Grid, kernel: Float[Array, "3 3 features"], stride: int) -> NewGrid:
    return _slide(_padded(x), kernel, stride)


def _depthwise_backward(stride: int, inputs: tuple[Grid, jax.Array], after: NewGrid) -> tuple[Grid, jax.Array]:
    def term(row: jax.Array, taps: list[jax.Array]) -> jax.Array:
        return jnp.stack([(row * each).sum(1, dtype=jnp.float32) for each in taps])

    x, kernel = inputs
    padded = _padded(after, stride)
    sums = _over_rows(term, x, padded).sum(1)
    return _slide(padded, kernel[::-1, ::-1], 1), sums.reshape(kernel.shape).astype(x.dtype)


@jax.custom_vjp
def _dense(x: Grid, kernel: Float[Array, "3 3 inputs outputs"]) -> NewGrid:
    return _xla(x, kernel)


def _dense_backward(inputs: tuple[Grid, jax.Array], after: NewGrid) -> tuple[Grid, jax.Array]:
    def term(row: jax.Array, taps: list[jax.Array]) -> jax.Array:
        return jnp.einsum("bwi,bwo->io", row, jnp.concatenate(taps, -1), preferred_element_type=jnp.float32)

    x, kernel = inputs
    sums = _over_rows(term, x, _padded(after)).reshape(x.shape[-1], 3, 3, -1).transpose(1, 2, 0, 3)
    return _xla(after, kernel[::-1, ::-1].swapaxes(2, 3)), sums.astype(x.dtype)


_depthwise.defvjp(lambda x, kernel, stride: (_depthwise(x, kernel, stride), (x, kernel)), _depthwise_backward)
_dense.defvjp(lambda x, kernel: (_dense(x, kernel), (x, kernel)), _dense_backward)
