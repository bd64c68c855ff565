"""The linear layer: in floats or quantised, with an optional low-rank adapter (LoRA, Hu et al. 2021)."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int8, Num

from meshwright.kernels.products import matmul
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

    @classmethod
    def blueprint(cls, inputs: Axis, outputs: Axis, *, bias: bool, std: float) -> Self:
        return cls(weight(inputs, outputs, std=std), weight(outputs) if bias else None, (inputs, outputs))

    def with_adapter(self, rank: int, alpha: float) -> Self:
        """This blueprint with an adapter that starts as no change. `lora_a` has PEFT's variance."""
        inputs, outputs = self.axes
        return dataclasses.replace(
            self,
            lora_a=weight(inputs, Axis("rank", rank), std=(3 * inputs.size) ** -0.5),
            lora_b=weight(Axis("rank", rank), outputs),
            lora_scale=alpha / rank,
        )

    def as_base(self, quantize: str | None) -> Self:
        """This blueprint as adapters are trained on it. In int8 it has a scale for each output, and in int4 groups."""
        if quantize == "int8":
            scale: Any = Weight(self.axes[1:], dtype="float32")
            return dataclasses.replace(self, weight=Weight(self.axes, dtype="int8"), int8_scale=scale)  # type: ignore[arg-type]
        return self.as_matrix(4) if quantize == "int4" else self

    def as_matrix(self, bits: int | None) -> Self:
        inputs, outputs = self.axes
        return dataclasses.replace(self, weight=Matrix.blueprint(outputs, inputs, bits))

    def __call__(self, x: Float[Array, "batch seq inputs"], execution: Execution) -> Float[Array, "batch seq outputs"]:
        y = _project(x, self.weight, execution)
        if self.int8_scale is not None:
            y = y.astype(jnp.float32) * self.int8_scale[None, None]
        y = y.astype(x.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            low = _project(x, self.lora_a, execution)
            low = checkpoint_name(execution.constrain(low, "batch", "seq", "rank"), "adapter")
            y += _project(low * self.lora_scale, self.lora_b, execution)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)[None, None]
        return execution.constrain(y, "batch", "seq", self.axes[1])


def linear(inputs: Axis, outputs: Axis, bias: bool = True, gain: float = 1.0) -> Linear:
    """The blueprint of a layer that starts by keeping the variance of its input, times `gain` squared."""
    return Linear.blueprint(inputs, outputs, bias=bias, std=gain * inputs.size**-0.5)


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
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(matrix, Matrix):
        return matrix.times(rows, execution).reshape(*x.shape[:-1], -1)
    return matmul(rows, matrix.astype(x.dtype), execution).reshape(*x.shape[:-1], -1)
