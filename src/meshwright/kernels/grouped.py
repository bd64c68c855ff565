"""Grouped products: rows that are sorted by expert, each times its own expert's matrix.

The work follows the number of rows, not of experts. Rows past the last group give zeros.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.parallel.sharding import Execution

_TILES_PER_EXPERT = 2  # More would waste less on padding, and copy the matrices more often.


def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    matrices: Float[Array, "experts inputs outputs"],
    counts: Int[Array, " experts"],
    execution: Execution,
) -> Float[Array, "rows outputs"]:
    """On one device's arrays. Only for a TPU does XLA keep the experts apart in `ragged_dot`."""
    if execution.native and rows.dtype == jnp.float32:
        return _native_product(rows, matrices.astype(rows.dtype), counts)
    if execution.platform == "tpu":
        in_groups = (jnp.arange(len(rows)) < counts.sum())[:, None]
        product = jax.lax.ragged_dot(jnp.where(in_groups, rows, 0), matrices.astype(rows.dtype), counts)
        return jnp.where(in_groups, product, 0)
    return times_tiles(rows, lambda experts: matrices[experts], counts)


def owners(counts: Int[Array, " groups"], length: int) -> Int[Array, " length"]:
    """The group of each item. Those past the end get the last."""
    return jnp.searchsorted(jnp.cumsum(counts)[:-1], jnp.arange(length), side="right", method="compare_all")


def times_tiles(
    rows: Float[Array, "rows inputs"], matrices_of: Callable[[jax.Array], jax.Array], counts: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    """Pads each group to whole tiles, and multiplies all tiles in one batch, each by a copy of its matrix."""
    num_rows, num_experts = len(rows), len(counts)
    height = max(1, num_rows // (_TILES_PER_EXPERT * num_experts))
    if height > 8:
        height += -height % 8
    num_tiles = (num_rows + num_experts * (height - 1)) // height

    tile_counts = -(-counts // height)
    padding = tile_counts * height - counts
    index = jnp.arange(num_rows)
    places = index + (jnp.cumsum(padding) - padding)[owners(counts, num_rows)]
    places = jnp.where(index < counts.sum(), places, num_tiles * height + index)

    tiles = jnp.zeros((num_tiles * height, rows.shape[1]), rows.dtype)
    tiles = tiles.at[places].set(rows, mode="drop", unique_indices=True).reshape(num_tiles, height, -1)
    products = tiles @ matrices_of(owners(tile_counts, num_tiles)).astype(rows.dtype)
    return products.reshape(num_tiles * height, -1).at[places].get(mode="fill", fill_value=0, unique_indices=True)


def _call_product(rows: jax.Array, matrices: jax.Array, counts: jax.Array, transposed: bool = False) -> jax.Array:
    product = jax.ShapeDtypeStruct((len(rows), matrices.shape[1 if transposed else 2]), jnp.float32)
    return native.call("grouped_product", product, rows, matrices, counts, transposed=transposed)


@jax.custom_vjp
def _native_product(rows: jax.Array, matrices: jax.Array, counts: jax.Array) -> jax.Array:
    return _call_product(rows, matrices, counts)


def _backward(operands: tuple[jax.Array, jax.Array, jax.Array], d_product: jax.Array) -> tuple:
    rows, matrices, counts = operands
    d_matrices = native.call("grouped_outer_products", matrices, rows, d_product, counts)
    return _call_product(d_product, matrices, counts, transposed=True), d_matrices, None


_native_product.defvjp(lambda *operands: (_call_product(*operands), operands), _backward)
