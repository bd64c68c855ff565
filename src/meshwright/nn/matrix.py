"""A matrix in the form that generating reads fastest: outputs first, perhaps quantised, and on a CPU packed."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshwright.kernels.grouped import times_frozen
from meshwright.kernels.packed import pack, packed_shape, times_packed, unpacked_rows
from meshwright.kernels.products import times_transposed
from meshwright.kernels.quantised import GROUP, quantise, restored, times_in_integers, whole_groups
from meshwright.nn.weights import Weight, module, static
from meshwright.parallel.sharding import Axis, Execution

_PACKED_TYPES = {32: jnp.float32, 16: jnp.bfloat16, 8: jnp.int8, 4: jnp.int8}


@module
class Matrix:
    values: Any
    scales: Any  # Only where it is quantised.
    shape: tuple[int, int] = static()  # Outputs and inputs.
    bits: int | None = static()  # Of a quantised or packed weight.
    packed: bool = static(default=False)

    @classmethod
    def blueprint(cls, outputs: Axis, inputs: Axis, bits: int | None, experts: tuple[Axis, ...] = ()) -> Self:
        """With an axis of `experts`, there is a matrix for each."""
        shape = (outputs.size, inputs.size)
        if bits is None:
            return cls(Weight((*experts, outputs, inputs)), None, shape, None)
        groups = Axis(inputs.name, -(-inputs.size // GROUP))
        steps = Weight((*experts, outputs, groups._replace(width=GROUP * bits // 8)), dtype="int8")
        return cls(steps, Weight((*experts, outputs, groups), dtype="bfloat16"), shape, bits)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def as_packed(self, float_bits: int) -> Self:
        """This blueprint as the native kernels hold it. Unless it is quantised, that is in float32 or bfloat16."""
        outputs, inputs = self.shape
        num_groups = -(-inputs // GROUP)

        def panels(num_words: int) -> Weight:
            sizes = packed_shape(outputs, num_words)
            return Weight((*self.values.axes[:-2], *map(Axis, ("panels", "words", "width"), sizes)), dtype="uint32")

        bits = self.bits or float_bits
        scales = panels(-(-num_groups // 2)) if self.bits else None
        return dataclasses.replace(self, values=panels(num_groups * bits), scales=scales, bits=bits, packed=True)

    def packing(self, floats: np.ndarray, execution: Execution) -> Self:
        """This packed blueprint, filled from an array that is outputs first."""
        assert self.packed and self.bits
        panels: Any
        if self.scales:
            steps, scales = jax.device_get(quantise(floats, self.bits))
            panels = pack(steps, 1), pack(scales, 2)
        else:
            panels = pack(floats.astype(_PACKED_TYPES[self.bits], copy=False), GROUP), None
        values, scales = jax.device_put(panels, execution.sharding())
        return dataclasses.replace(self, values=values, scales=scales)

    def times(self, rows: Float[Array, "rows inputs"], execution: Execution) -> Float[Array, "rows outputs"]:
        """In float32."""
        if self.bits is None:
            return times_transposed(rows, self.values, execution)
        if self.packed:
            return times_packed(rows, self.values, self.scales, self.bits, self.shape[0])
        if execution.platform == "cpu" and len(rows) == 1:  # One token: a training step, with its gradient, has more.
            return times_in_integers(rows, self.values, self.scales, self.bits)
        matrix = restored(self.values, self.scales, self.bits).astype(rows.dtype)
        return times_transposed(whole_groups(rows), matrix, execution)

    def times_by_expert(
        self, rows: Float[Array, "rows inputs"], counts: Int[Array, " experts"], execution: Execution
    ) -> Float[Array, "rows outputs"]:
        """The rows are sorted by expert, and `counts` says how many each has."""
        if self.packed:
            assert self.bits
            return times_packed(rows, self.values, self.scales, self.bits, self.shape[0], counts)

        def matrices(experts: Any) -> jax.Array:
            if self.bits is None:
                return self.values[experts].mT
            return restored(self.values[experts], self.scales[experts], self.bits)[..., : rows.shape[1]].mT

        return times_frozen(rows, matrices, counts, execution)

    def __getitem__(self, outputs: Int[Array, "..."]) -> Float[Array, "... inputs"]:
        """Looks up rows, as in an embedding."""
        if self.bits is None:
            return self.values[outputs]
        if not self.packed:
            return restored(self.values[outputs], self.scales[outputs], self.bits)[..., : self.shape[1]]
        rows = unpacked_rows(self.values, outputs, _PACKED_TYPES[self.bits])
        if self.scales is not None:
            scales = unpacked_rows(self.scales, outputs, jnp.bfloat16)
            rows = restored(rows, scales[..., : -(-self.shape[1] // GROUP)], self.bits)
        return rows[..., : self.shape[1]]
