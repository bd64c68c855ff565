"""The linear layer: in floats or int8, with an optional low-rank adapter (LoRA, Hu et al. 2021)."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int8, Num

from meshwright.kernels.products import times_transposed, times_transposed_int8
from meshwright.nn.weights import Weight, module, static, weight
from meshwright.parallel.sharding import Axis, Execution


@module
class Linear:
    weight: Num[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None
    axes: tuple[Axis, Axis] = static()
    lora_a: Float[Array, "inputs rank"] | None = None
    lora_b: Float[Array, "rank outputs"] | None = None
    lora_scale: float = static(default=1.0)
    int8_scale: Float[Array, " outputs"] | None = None
    transposed: bool = static(default=False)  # Whether `weight` is held outputs first.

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

    def held_as(self, *, int8: bool, transposed: bool) -> Self:
        """This blueprint with its weight in another form. A CPU decodes fastest from a transposed one."""
        if not (int8 or transposed):
            return self
        matrix = Weight(self.axes[::-1] if transposed else self.axes, dtype="int8" if int8 else None)
        scale = Weight(self.axes[1:], dtype="float32") if int8 else None
        return dataclasses.replace(self, weight=matrix, int8_scale=scale, transposed=transposed)  # type: ignore[arg-type]

    def __call__(self, x: Float[Array, "batch seq inputs"], execution: Execution) -> Float[Array, "batch seq outputs"]:
        y = self._product(x, execution.platform)
        if self.int8_scale is not None:
            y = y.astype(jnp.float32) * self.int8_scale[None, None]
        y = y.astype(x.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            low = _project(x, self.lora_a)
            low = checkpoint_name(execution.constrain(low, "batch", "seq", "rank"), "adapter")
            y += _project(low * self.lora_scale, self.lora_b)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)[None, None]
        return execution.constrain(y, "batch", "seq", self.axes[1])

    def _product(self, x: jax.Array, platform: str) -> jax.Array:
        if not self.transposed:
            return _project(x, self.weight)
        rows = x.reshape(-1, x.shape[-1])
        if self.int8_scale is None:
            return times_transposed(rows, self.weight, platform).reshape(*x.shape[:-1], -1)
        return times_transposed_int8(rows, self.weight).reshape(*x.shape[:-1], -1)


def linear(inputs: Axis, outputs: Axis, bias: bool = True, gain: float = 1.0) -> Linear:
    """The blueprint of a layer that starts by keeping the variance of its input, times `gain` squared."""
    return Linear.blueprint(inputs, outputs, bias=bias, std=gain * inputs.size**-0.5)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


@jax.jit
def quantize(
    matrix: Float[Array, "*layers inputs outputs"],
) -> tuple[Int8[Array, "*layers inputs outputs"], Float[Array, "*layers outputs"]]:
    """Rounds each output's weights to 255 even steps, and gives the size of a step."""
    matrix = matrix.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(matrix).max(-2), 1e-30) / 127
    return jnp.round(matrix / scale[..., None, :]).astype(jnp.int8), scale


def _project(
    x: Float[Array, "batch seq inputs"], matrix: Num[Array, "inputs outputs"]
) -> Float[Array, "batch seq outputs"]:
    return (x.reshape(-1, x.shape[-1]) @ matrix.astype(x.dtype)).reshape(*x.shape[:-1], -1)
