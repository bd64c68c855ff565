"""A 3x3 convolution in 16 products for each 2x2 outputs, in place of 36 (Lavin and Gray 2016).

XLA does not do this on a CPU. Tiles of 4x4 outputs save more products, but make the rounding error ten times as large.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.kernels.convolution import Grid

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


def pays(side: int, kernel: Kernel, dtype: jnp.dtype, platform: str) -> bool:
    return platform == "cpu" and dtype == jnp.float32 and side % 2 == 0 and min(kernel.shape[2:]) >= 16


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
