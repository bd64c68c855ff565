"""The linear layer, with an optional low-rank adapter (LoRA, Hu et al. 2021)."""

import dataclasses
from typing import Self

from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.layers.weights import module, static, weight
from meshwright.runtime.sharding import Axis, Execution


@module
class Linear:
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None
    axes: tuple[Axis, Axis] = static()
    lora_a: Float[Array, "inputs rank"] | None = None
    lora_b: Float[Array, "rank outputs"] | None = None
    lora_scale: float = static(default=1.0)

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

    def __call__(self, x: Float[Array, "batch seq inputs"], execution: Execution) -> Float[Array, "batch seq outputs"]:
        y = _project(x, self.weight)
        if self.lora_a is not None and self.lora_b is not None:
            low = _project(x, self.lora_a)
            low = checkpoint_name(execution.constrain(low, "batch", "seq", "rank"), "adapter")
            y += _project(low * self.lora_scale, self.lora_b)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)[None, None]
        return execution.constrain(y, "batch", "seq", self.axes[1])


def _project(
    x: Float[Array, "batch seq inputs"], matrix: Float[Array, "inputs outputs"]
) -> Float[Array, "batch seq outputs"]:
    return (x.reshape(-1, x.shape[-1]) @ matrix.astype(x.dtype)).reshape(*x.shape[:-1], -1)
