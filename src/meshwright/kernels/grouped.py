"""Grouped products: rows that are sorted by expert, each times its own expert's matrix.

The work follows the number of rows, not of experts. Rows past the last group give zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.parallel.sharding import Execution

_TILES_PER_EXPERT = 2  # More would waste less on padding, and copy the matrices more often.
_LEAST_TURN = 64  # With fewer rows for each expert, an accelerator only waits for the matrices.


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


def times_frozen(
    rows: Float[Array, "rows inputs"],
    matrices_of: Callable[[Any], jax.Array],
    counts: Int[Array, " experts"],
    execution: Execution,
) -> Float[Array, "rows outputs"]:
    """For matrices that get no gradient, and may be quantised. `matrices_of(index)` gives them as floats.

    Copying matrices would be most of an accelerator's work here, so it is done only where few experts have a row.
    """
    if execution.platform == "cpu" or 2 * len(rows) <= len(counts):
        return times_tiles(rows, matrices_of, counts)
    return _in_turns(rows, matrices_of(slice(None)).astype(rows.dtype), counts)


@jax.custom_vjp
def _in_turns(rows: jax.Array, matrices: jax.Array, counts: jax.Array) -> jax.Array:
    """In a turn, every matrix takes up to twice an even share of the rows. The busiest decides how many turns."""
    num_rows = len(rows)
    height = min(num_rows, max(_LEAST_TURN, 2 * num_rows // len(counts)))
    starts = jnp.cumsum(counts) - counts

    def take_turn(turn: jax.Array, products: jax.Array) -> jax.Array:
        offsets = turn * height + jnp.arange(height)[None]
        places = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, num_rows)
        return products.at[places].set(rows.at[places].get(mode="fill", fill_value=0) @ matrices, mode="drop")

    zeros = jnp.zeros((num_rows, matrices.shape[2]), rows.dtype)
    return jax.lax.fori_loop(0, -(-counts.max() // height), take_turn, zeros)


_in_turns.defvjp(
    lambda rows, *others: (_in_turns(rows, *others), others),
    lambda others, d_product: (_in_turns(d_product, others[0].mT, others[1]), None, None),
)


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
