"""The linear layer: in floats or quantised, with an optional low-rank adapter (LoRA, Hu et al. 2021)."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Int8, Num, UInt32

from meshwright.kernels.grouped import grouped_matmul, owners, times_frozen
from meshwright.kernels.products import matmul
from meshwright.nn.adapter_bank import AdapterBank
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import Weight, module, static, weight
from meshwright.parallel.sharding import Axis, Execution


@module
class Linear:
    weight: Num[Array, "inputs outputs"] | Matrix
    bias: Float[Array, " outputs"] | None
    axes: tuple[Axis, Axis] = static()
    lora_a: Float[Array, "inputs rank"] | None = None
    lora_b: Float[Array, "rank outputs"] | None = None
    lora_scale: float = static(default=1.0)
    int8_scale: Float[Array, " outputs"] | None = None
    experts: tuple[Axis, ...] = static(default=())  # With this axis, every array has it in front. See `by_expert`.
    stays_plain: bool = static(default=False)  # Whether it is never quantised or packed, so that it can be `merged`.
    bank: AdapterBank | None = None  # Only in the engine.
    dropout: float = static(default=0.0)  # Of the adapter's input. Only in training, which gives the key.
    dropout_key: UInt32[Array, " 2"] | None = None

    @classmethod
    def blueprint(cls, inputs: Axis, outputs: Axis, *, bias: bool, std: float, experts: tuple[Axis, ...] = ()) -> Self:
        matrix = weight(*experts, inputs, outputs, std=std)
        return cls(matrix, weight(*experts, outputs) if bias else None, (inputs, outputs), experts=experts)

    def with_adapter(self, rank: int, alpha: float) -> Self:
        """This blueprint with an adapter that starts as no change. `lora_a` has PEFT's variance."""
        inputs, outputs = self.axes
        return dataclasses.replace(
            self,
            lora_a=weight(*self.experts, inputs, Axis("rank", rank), std=(3 * inputs.size) ** -0.5),
            lora_b=weight(*self.experts, Axis("rank", rank), outputs),
            lora_scale=alpha / rank,
        )

    def as_base(self, quantize: str | None) -> Self:
        """This blueprint as adapters are trained on it. In int8 it has a scale for each output, and in int4 groups."""
        if quantize == "int8" and not self.stays_plain:
            steps: Any = Weight((*self.experts, *self.axes), dtype="int8")
            scale: Any = Weight((*self.experts, self.axes[1]), dtype="float32")
            return dataclasses.replace(self, weight=steps, int8_scale=scale)
        return self.as_matrix(4) if quantize == "int4" else self

    def as_matrix(self, bits: int | None) -> Self:
        inputs, outputs = self.axes
        matrix = Matrix.blueprint(outputs, inputs, bits, self.experts)
        return self if self.stays_plain else dataclasses.replace(self, weight=matrix)

    def merged(self) -> Float[Array, "*experts inputs outputs"]:
        """Its matrix, with its adapter added in."""
        assert not isinstance(self.weight, Matrix)
        if self.lora_a is None or self.lora_b is None:
            return self.weight
        return self.weight + (self.lora_scale * self.lora_a @ self.lora_b).astype(self.weight.dtype)

    def __call__(self, x: Float[Array, "batch seq inputs"], execution: Execution) -> Float[Array, "batch seq outputs"]:
        y = _project(x, self.weight, execution)
        if self.int8_scale is not None:
            y = y.astype(jnp.float32) * self.int8_scale[None, None]
        y = y.astype(x.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            low = _project(self._dropped(x), self.lora_a, execution)
            low = checkpoint_name(execution.constrain(low, "batch", "seq", "rank"), "adapter")
            y += _project(low * self.lora_scale, self.lora_b, execution)
        if self.bank:
            y = self.bank.added(y, x, execution)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)[None, None]
        return execution.constrain(y, "batch", "seq", self.axes[1])

    def _dropped(self, x: jax.Array) -> jax.Array:
        if self.dropout_key is None:
            return x
        key = jax.random.wrap_key_data(self.dropout_key, impl="threefry2x32")
        return jnp.where(jax.random.bernoulli(key, 1 - self.dropout, x.shape), x / (1 - self.dropout), 0)

    def by_expert(
        self, rows: Float[Array, "rows inputs"], counts: Int[Array, " experts"], execution: Execution
    ) -> Float[Array, "rows outputs"]:
        """On one device's arrays. The rows are sorted by expert, and `counts` says how many each has."""
        matrices = self.weight
        if isinstance(matrices, Matrix):
            y = matrices.times_by_expert(rows, counts, execution)
        elif self.int8_scale is not None:
            y = times_frozen(rows, lambda experts: matrices[experts], counts, execution)
            y = y.astype(jnp.float32) * self.int8_scale[owners(counts, len(rows))]
        else:
            y = grouped_matmul(rows, matrices, counts, execution)
        y = y.astype(rows.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            low = checkpoint_name(grouped_matmul(rows, self.lora_a, counts, execution), "adapter")
            y += grouped_matmul(low * self.lora_scale, self.lora_b, counts, execution)
        if self.bank:
            y = self.bank.added_by_expert(y, rows, counts, execution)
        if self.bias is not None:
            y += self.bias.astype(rows.dtype)[owners(counts, len(rows))]
        return y


def linear(inputs: Axis, outputs: Axis, bias: bool = True, gain: float = 1.0) -> Linear:
    """The blueprint of a layer that starts by keeping the variance of its input, times `gain` squared."""
    return Linear.blueprint(inputs, outputs, bias=bias, std=gain * inputs.size**-0.5)


def is_linear(part: Any) -> bool:
    return isinstance(part, Linear)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


@jax.jit
def quantise_by_output(
    matrix: Float[Array, "*layers inputs outputs"],
) -> tuple[Int8[Array, "*layers inputs outputs"], Float[Array, "*layers outputs"]]:
    """Rounds each output's weights to 255 even steps, and gives the size of a step."""
    matrix = matrix.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(matrix).max(-2), 1e-30) / 127
    return jnp.round(matrix / scale[..., None, :]).astype(jnp.int8), scale


def _project(
    x: Float[Array, "batch seq inputs"], matrix: Num[Array, "inputs outputs"] | Matrix, execution: Execution
) -> Float[Array, "batch seq outputs"]:
    rows = execution.fold(x).reshape(-1, x.shape[-1])
    if isinstance(matrix, Matrix):
        return execution.unfold(matrix.times(rows, execution), *x.shape[:2])
    return execution.unfold(matmul(rows, matrix.astype(x.dtype), execution), *x.shape[:2])
