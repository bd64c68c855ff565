"""Matrices in the layout that `native/packed.h` reads, and their products."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from meshwright.kernels import native
from meshwright.kernels.quantised import GROUP, whole_groups

Panels = UInt32[Array, "*experts panels words width"]


def packed_shape(num_outputs: int, num_words: int) -> tuple[int, int, int]:
    width = native.panel_width()
    return -(-num_outputs // width), num_words, width


def pack(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """The 32-bit words of a matrix of any type, whose rows are outputs and are padded to a `multiple` of entries."""
    width = native.panel_width()
    *experts, num_outputs, num_inputs = matrix.shape
    padding = (*(0 for _ in experts), -num_outputs % width, -num_inputs % multiple)
    if any(padding):
        matrix = np.pad(matrix, [(0, each) for each in padding])
    words = np.ascontiguousarray(matrix).view(np.uint32)
    return words.reshape(*experts, -1, width, words.shape[-1]).swapaxes(-1, -2)


def pack_floats(matrix: Float[Array, "*experts outputs inputs"]) -> Panels:
    """As `pack`, for float32 that is on the device."""
    width = native.panel_width()
    *experts, num_outputs, num_inputs = matrix.shape
    padded = jnp.pad(matrix, [(0, 0)] * len(experts) + [(0, -num_outputs % width), (0, -num_inputs % GROUP)])
    words = jax.lax.bitcast_convert_type(padded, jnp.uint32)
    return words.reshape(*experts, -1, width, words.shape[-1]).swapaxes(-1, -2)


def unpacked_rows(panels: Panels, outputs: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Rows of the matrix that was packed, with their padding."""
    panel, lane = jnp.divmod(outputs, panels.shape[2])
    return jax.lax.bitcast_convert_type(panels[panel, :, lane], dtype).reshape(*outputs.shape, -1)


def times_packed(
    rows: Float[Array, "rows inputs"],
    words: Panels,
    scales: jax.Array | None,
    bits: int,
    num_outputs: int,
    counts: Int[Array, " experts"] | None = None,
) -> Float[Array, "rows outputs"]:
    """With `counts`, each expert's matrix takes so many of the rows, in turn."""
    return native.call(
        "packed_product" if counts is None else "grouped_packed_product",
        jax.ShapeDtypeStruct((len(rows), num_outputs), jnp.float32),
        whole_groups(rows.astype(jnp.float32)),
        words,
        words if scales is None else scales,
        *([] if counts is None else [counts]),
        bits=np.int64(bits),
    )
