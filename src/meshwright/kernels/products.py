"""Products of a few rows with a large matrix, arranged as XLA's CPU library runs them fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

_FEW_ROWS = 64


def times_transposed(
    rows: Float[Array, "rows inputs"], matrix: Float[Array, "outputs inputs"], platform: str
) -> Float[Array, "rows outputs"]:
    """`rows @ matrix.T`, in float32.

    YNNPACK repacks its right operand at every call, which for a few rows takes as long as the product. So
    the matrix goes on the left, and barriers keep XLA from swapping the two back. XLA keeps a product with one
    row for its own loop, on one thread, unless it comes as a batch: here, of the matrix's two halves.
    """
    if platform != "cpu" or len(rows) > _FEW_ROWS:
        return jnp.einsum("ri,oi->ro", rows, matrix, preferred_element_type=jnp.float32)
    columns = rows.T
    if len(rows) == 1 and len(matrix) % 2 == 0:
        matrix = matrix.reshape(2, -1, matrix.shape[1])
        columns = jnp.stack([columns, columns])
    product = jnp.matmul(matrix, jax.lax.optimization_barrier(columns), preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(product).reshape(-1, len(rows)).T


def times_transposed_int8(
    rows: Float[Array, "rows inputs"], matrix: Int8[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """`rows @ matrix.T`, in float32, without widening the matrix, which costs more than the product.

    YNNPACK multiplies int8 only by int8. Activations have outliers that 8 bits cannot hold, so each is
    written as two digits, which keep 15 bits.
    """
    rows = rows.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(rows).max(-1, keepdims=True), 1e-30) / 127
    high = jnp.round(rows / unit)
    digits = jnp.concatenate([high, jnp.round((rows / unit - high) * 254)]).astype(jnp.int8)
    sums = jax.lax.dot_general(digits, matrix, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)
    upper, lower = jnp.split(sums.astype(jnp.float32), 2)
    return (upper + lower / 254) * unit
