"""Products of matrices, arranged as each platform runs them fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.kernels import native
from meshwright.parallel.sharding import Execution

_FEW_ROWS = 64


def matmul(
    left: jax.Array,
    right: jax.Array,
    execution: Execution,
    *,
    transposed: tuple[bool, bool] = (False, False),
    dtype: jax.typing.DTypeLike | None = None,
) -> jax.Array:
    """`left @ right` for two matrices, either of which may be given `transposed`."""
    if execution.native_products and left.dtype == jnp.float32 and left.shape[transposed[0]] > _FEW_ROWS:
        return _native_matmul(left, right, *transposed)
    contracted = ((int(not transposed[0]),), (int(transposed[1]),))
    return jax.lax.dot_general(left, right, (contracted, ((), ())), preferred_element_type=dtype)


def add_outer_products(
    sums: Float[Array, "height width"],
    left: Float[Array, "rows height"],
    right: Float[Array, "rows width"],
    execution: Execution,
) -> Float[Array, "height width"]:
    """`sums + left.T @ right`, in float32. It has no gradient."""
    if execution.native_products and left.dtype == jnp.float32:
        return native.call("add_outer_products", sums, sums, left, right, in_place={0: 0})
    return sums + matmul(left, right, execution, transposed=(True, False), dtype=jnp.float32)


def _call_matmul(left: jax.Array, right: jax.Array, left_transposed: bool, right_transposed: bool) -> jax.Array:
    product = jax.ShapeDtypeStruct((left.shape[left_transposed], right.shape[not right_transposed]), jnp.float32)
    return native.call(
        "matmul", product, left, right, left_transposed=left_transposed, right_transposed=right_transposed
    )


def _forward(left: jax.Array, right: jax.Array, *transposed: bool) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _call_matmul(left, right, *transposed), (left, right)


def _backward(
    left_transposed: bool, right_transposed: bool, operands: tuple[jax.Array, jax.Array], d_product: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right = operands
    d_left = _call_matmul(d_product, right, False, not right_transposed)
    if right_transposed:
        d_right = _call_matmul(d_product, left, True, left_transposed)
    else:
        d_right = _call_matmul(left, d_product, not left_transposed, False)
    return d_left.T if left_transposed else d_left, d_right


_native_matmul = jax.custom_vjp(_call_matmul, nondiff_argnums=(2, 3))
_native_matmul.defvjp(_forward, _backward)


def times_transposed(
    rows: Float[Array, "rows inputs"], matrix: Float[Array, "outputs inputs"], execution: Execution
) -> Float[Array, "rows outputs"]:
    """`rows @ matrix.T`, in float32.

    YNNPACK repacks its right operand at every call, which for a few rows takes as long as the product. So
    the matrix goes on the left, and barriers keep XLA from swapping the two back. XLA keeps a product with one
    row for its own loop, on one thread, unless it comes as a batch: here, of the matrix's two halves.
    """
    if execution.platform != "cpu" or len(rows) > _FEW_ROWS:
        return matmul(rows, matrix, execution, transposed=(False, True), dtype=jnp.float32)
    columns = rows.T
    if len(rows) == 1 and len(matrix) % 2 == 0:
        matrix = matrix.reshape(2, -1, matrix.shape[1])
        columns = jnp.stack([columns, columns])
    product = jnp.matmul(matrix, jax.lax.optimization_barrier(columns), preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(product).reshape(-1, len(rows)).T
