"""Matrices in the layout that `native/packed.h` reads, and their products."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from meshwright.kernels import native
from meshwright.kernels.quantised import whole_groups

Panels = UInt32[Array, "panels words width"]


def packed_shape(num_outputs: int, num_words: int) -> tuple[int, int, int]:
    width = native.panel_width()
    return -(-num_outputs // width), num_words, width


def pack(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """The 32-bit words of a matrix of any type, whose rows are outputs and are padded to a `multiple` of entries."""
    width = native.panel_width()
    padding = (-matrix.shape[0] % width, -matrix.shape[1] % multiple)
    if any(padding):
        matrix = np.pad(matrix, [(0, each) for each in padding])
    words = np.ascontiguousarray(matrix).view(np.uint32)
    return words.reshape(len(words) // width, width, -1).swapaxes(1, 2)


def unpacked_rows(panels: Panels, outputs: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Rows of the matrix that was packed, with their padding."""
    panel, lane = jnp.divmod(outputs, panels.shape[2])
    return jax.lax.bitcast_convert_type(panels[panel, :, lane], dtype).reshape(*outputs.shape, -1)


def times_packed(
    rows: Float[Array, "rows inputs"], words: Panels, scales: jax.Array | None, bits: int, num_outputs: int
) -> Float[Array, "rows outputs"]:
    return native.call(
        "packed_product",
        jax.ShapeDtypeStruct((len(rows), num_outputs), jnp.float32),
        whole_groups(rows.astype(jnp.float32)),
        words,
        words if scales is None else scales,
        bits=np.int64(bits),
    )
