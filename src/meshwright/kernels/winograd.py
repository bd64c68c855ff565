"""A 3x3 convolution in 16 products for each 2x2 outputs, in place of 36 (Lavin and Gray 2016).

XLA does not do this on a CPU. Tiles of 4x4 outputs save more products, but make the rounding error ten times as large.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.kernels import convolution, native
from meshwright.kernels.convolution import Grid, as_grid, as_places
from meshwright.parallel.sharding import Execution

Kernel = Float[Array, "3 3 inputs outputs"]
Output = Float[Array, "batch side side channels"]
Tiles = Float[Array, "place tiles features"]
_OF_INPUT, _OF_KERNEL, _TO_OUTPUT = (
    np.kron(np.array(each), np.array(each)).astype(np.float32)
    for each in (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    )
)


def convolve_with_bias(x: Grid, kernel: Kernel, bias: Float[Array, "batch outputs"], execution: Execution) -> Output:
    """By Winograd's method where that is faster. Each image has a bias of its own."""
    kernel = kernel.astype(x.dtype)
    bias = bias.astype(x.dtype)
    suits = execution.platform == "cpu" and x.dtype == jnp.float32 and x.shape[1] % 2 == 0
    if suits and execution.native_products:
        return _native(x, kernel, bias)
    if suits and min(kernel.shape[2:]) >= 16:
        return convolve(x, kernel) + bias[:, None, None]
    return as_grid(convolution.convolve(as_places(x), kernel, 1, execution.platform)) + bias[:, None, None]


@jax.custom_vjp
def _native(x: Grid, kernel: Kernel, bias: Float[Array, "batch outputs"]) -> Output:
    out = jax.ShapeDtypeStruct((*x.shape[:3], kernel.shape[3]), x.dtype)
    return native.call("convolution", out, x, kernel, bias, backward=False)


def _native_backward(inputs: tuple[Grid, Kernel], after: Output) -> tuple[Grid, Kernel, jax.Array]:
    x, kernel = inputs
    d_x = native.call("convolution", x, after, kernel, jnp.zeros_like(x[:, 0, 0]), backward=True)
    d_kernel = native.call("convolution_gradient", kernel, x, after)
    places = as_places(after)
    d_bias = jnp.einsum("bp,bpo->bo", jnp.ones(places.shape[:2]), places)  # A CPU takes far longer over `sum(1)`.
    return d_x, d_kernel, d_bias


_native.defvjp(lambda x, kernel, bias: (_native(x, kernel, bias), (x, kernel)), _native_backward)


def _mixed(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    return jnp.tensordot(matrix, x, 1)


def _input_tiles(x: Grid) -> Tiles:
    side = x.shape[1]
    padded = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    places = [padded[:, i : i + side - 1 : 2, j : j + side - 1 : 2] for i in range(4) for j in range(4)]
    return _mixed(_OF_INPUT, jnp.stack([each.reshape(-1, x.shape[3]) for each in places]))


def _applied(tiles: Tiles, kernel: Kernel, like: jax.Array, formula: str) -> Output:
    products = jnp.einsum(formula, tiles, _mixed(_OF_KERNEL, kernel.reshape(9, *kernel.shape[2:])))
    batch, side = like.shape[:2]
    outputs = _mixed(_TO_OUTPUT, products).reshape(2, 2, batch, side // 2, side // 2, -1)
    return outputs.transpose(2, 3, 0, 4, 1, 5).reshape(batch, side, side, -1)


@jax.custom_vjp
def convolve(x: Grid, kernel: Kernel) -> Output:
    return _applied(_input_tiles(x), kernel, x, "pti,pio->pto")


def _backward(inputs: tuple[Grid, Kernel], after: Output) -> tuple[Grid, Kernel]:
    """Both gradients come from the tiles of `after`, so the forward pass keeps none of its own."""
    x, kernel = inputs
    tiles = _input_tiles(after)
    batch, side, _, width = x.shape
    own = x.reshape(batch, side // 2, 2, side // 2, 2, width).transpose(2, 4, 0, 1, 3, 5).reshape(4, -1, width)
    sums = _mixed(_OF_KERNEL.T, jnp.einsum("pti,pto->pio", _mixed(_TO_OUTPUT.T, own), tiles))
    return _applied(tiles, kernel[::-1, ::-1], x, "pto,pio->pti"), sums.reshape(kernel.shape)[::-1, ::-1]


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), _backward)
