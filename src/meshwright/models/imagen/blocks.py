"""The layers of the U-Nets. Each takes and gives square images, whose places are listed row by row."""

import dataclasses
import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from meshwright.kernels.attention.across import attend_across
from meshwright.kernels.convolution import (
    TAPS,
    NewPlaces,
    Places,
    as_grid,
    as_places,
    convolve,
    convolve_from_corner,
    halve,
)
from meshwright.kernels.group_norm import group_norm
from meshwright.kernels.winograd import convolve_with_bias
from meshwright.nn.linear import Linear, linear
from meshwright.nn.mlp import ACTIVATIONS, Activation
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Resize = Literal["down", "up"] | None
# A convolution goes `down` by striding, perhaps `from_corner`, with no padding above or on the left. To go `up` it
# runs on the small side, and each place gives four; or it runs on the input `doubled`.
Stride = Literal["down", "from_corner", "up", "doubled"] | None
LORA_KINDS = ("query", "key", "value", "out", "text_key", "text_value", "first", "second", "shortcut", "modulate")


class Conditioning(NamedTuple):
    vector: Float[Array, "batch 1 width"]  # Of the noise levels, and the pooled text or the class.
    text: Float[Array, "batch words width"] | None
    present: Bool[Array, "batch words"] | None


def doubled(x: Places) -> NewPlaces:
    return as_places(as_grid(x).repeat(2, 1).repeat(2, 2))


@module
class GroupNorm:
    """The norm, and the activation that follows it."""

    weight: Float[Array, " features"]
    bias: Float[Array, " features"]
    num_groups: int = static()
    epsilon: float = static()
    activation: Activation | None = static()

    @classmethod
    def blueprint(
        cls, width: int, num_groups: int | None = None, epsilon: float = 1e-5, activation: Activation | None = "silu"
    ) -> Self:
        """By default there are 32 groups, or fewer that each have four features or more."""
        features = Axis("features", width)
        num_groups = num_groups or math.gcd(32, width // math.gcd(4, width))
        return cls(weight(features, mean=1), weight(features), num_groups, epsilon, activation)

    def __call__(
        self, x: Places, execution: Execution, modulation: Float[Array, "batch 1 twice"] | None = None
    ) -> Places:
        """`modulation` is a scale and then a shift."""
        gain, offset = (jnp.tile(each.astype(jnp.float32)[None], (len(x), 1)) for each in (self.weight, self.bias))
        if modulation is not None:
            scale, shift = jnp.split(modulation[:, 0].astype(jnp.float32), 2, 1)
            gain = gain * (1 + scale)
            offset = offset * (1 + scale) + shift
        x = group_norm(x, gain, offset, self.num_groups, self.epsilon, self.activation == "silu", execution)
        return ACTIVATIONS[self.activation](x) if self.activation not in (None, "silu") else x


@module
class Convolution:
    """3x3. Its adapter is PEFT's: a 3x3 convolution to a few features, and a 1x1 back."""

    weight: Float[Array, "3 3 inputs outputs"]
    bias: Float[Array, " outputs"]
    resize: Stride = static(default=None)
    lora_a: Float[Array, "3 3 inputs rank"] | None = None
    lora_b: Float[Array, "rank outputs"] | None = None
    lora_scale: float = static(default=1.0)

    @classmethod
    def blueprint(
        cls, inputs: int, outputs: int, resize: Stride = None, gain: float = 1, closing: bool = False
    ) -> Self:
        """A `closing` one reads what the `model` axis has split, and sums it."""
        names = ("mlp", "embed") if closing else ("embed", "mlp")
        into = Axis(names[0], inputs)
        out = Axis(names[1], outputs * (4 if resize == "up" else 1))
        return cls(weight(*TAPS, into, out, std=gain * (9 * inputs) ** -0.5), weight(out), resize)

    def with_adapter(self, rank: int, alpha: float) -> Self:
        *_, inputs, outputs = self.weight.axes  # type: ignore[attr-defined]
        return dataclasses.replace(
            self,
            lora_a=weight(*TAPS, inputs, Axis("rank", rank), std=(27 * inputs.size) ** -0.5),
            lora_b=weight(Axis("rank", rank), outputs),
            lora_scale=alpha / rank,
        )

    def _kernel(self) -> jax.Array:
        """A narrow convolution is so much less efficient than a wide one that the adapter is added in instead."""
        if self.lora_a is None or self.lora_b is None:
            return self.weight
        change = jnp.tensordot(self.lora_a, self.lora_b * self.lora_scale, 1)
        return self.weight.astype(jnp.float32) + change.astype(jnp.float32)

    def __call__(
        self,
        x: Places,
        _: Conditioning | None,
        execution: Execution,
        shift: Float[Array, "batch 1 outputs"] | None = None,
    ) -> NewPlaces:
        bias = jnp.tile(self.bias.astype(x.dtype)[None, None], (len(x), 1, 1))
        bias = bias if shift is None else bias + shift
        if self.resize == "down":
            return convolve(x, self._kernel(), 2, execution.platform) + bias
        if self.resize == "from_corner":
            return convolve_from_corner(x, self._kernel(), execution.platform) + bias
        grid = as_grid(doubled(x) if self.resize == "doubled" else x)
        grid = convolve_with_bias(grid, self._kernel(), bias[:, 0], execution)
        if self.resize == "up":
            side = grid.shape[1]
            return grid.reshape(len(x), side, side, 2, -1).swapaxes(2, 3).reshape(len(x), 4 * side**2, -1)
        return as_places(grid)


@module
class Residual:
    """BigGAN's block, whose second norm is modulated; or DDPM's, where `modulate` only shifts that norm's input.

    Without `modulate` it is the Efficient U-Net's.
    """

    first_norm: GroupNorm
    first: Convolution
    modulate: Linear | None
    second_norm: GroupNorm
    second: Convolution
    shortcut: Linear | None
    resize: Resize = static()
    only_shifts: bool = static(default=False)
    divisor: float = static(default=1.0)

    @classmethod
    def blueprint(
        cls, inputs: int, outputs: int, condition_width: int | None, resize: Resize = None, only_shifts: bool = False
    ) -> Self:
        condition = condition_width and Axis("embed", condition_width)
        return cls(
            GroupNorm.blueprint(inputs),
            Convolution.blueprint(inputs, outputs),
            linear(condition, Axis("features", outputs if only_shifts else 2 * outputs)) if condition else None,
            GroupNorm.blueprint(outputs),
            Convolution.blueprint(outputs, outputs, gain=0.1, closing=True),
            linear(Axis("embed", inputs), Axis("features", outputs)) if inputs != outputs or not condition else None,
            resize,
            only_shifts,
        )

    def __call__(self, x: Places, given: Conditioning, execution: Execution) -> NewPlaces:
        y = self.first_norm(x, execution)
        if self.resize:
            x, y = (halve(each, "average") if self.resize == "down" else doubled(each) for each in (x, y))
        modulation = self.modulate(given.vector, execution) if self.modulate else None
        y = self.first(y, None, execution, modulation if self.only_shifts else None)
        y = self.second_norm(y, execution, None if self.only_shifts else modulation)
        y = self.second(y, None, execution)
        return (y + (self.shortcut(x, execution) if self.shortcut else x)) / self.divisor


@module
class Condition:
    """Scales and shifts a whole level of the Efficient U-Net."""

    modulate: Linear

    @classmethod
    def blueprint(cls, width: int, condition_width: int) -> Self:
        return cls(linear(Axis("embed", condition_width), Axis("features", 2 * width), gain=0.3))

    def __call__(self, x: Places, given: Conditioning, execution: Execution) -> Places:
        gain, offset = jnp.split(self.modulate(given.vector, execution), 2, 2)
        return x * (1 + gain) + offset


@module
class SpatialAttention:
    """An image attends to itself, to the text, or to both in one softmax."""

    norm: Norm | GroupNorm | None
    query: Linear
    key: Linear | None
    value: Linear | None
    text_key: Linear | None
    text_value: Linear | None
    out: Linear
    num_heads: int = static()
    text_norm: GroupNorm | None = None
    divisor: float = static(default=1.0)

    @classmethod
    def blueprint(
        cls, width: int, inner: int, head_width: int, text_width: int | None, to_self: bool, bias: bool = False
    ) -> Self:
        embed = Axis("embed", width)
        heads = Axis("heads", inner // head_width, head_width)
        own = linear(embed, heads, bias)
        text = linear(Axis("embed", text_width), heads, bias) if text_width else None
        mine = own if to_self else None
        return cls(layer_norm(width), own, mine, mine, text, text, linear(heads, embed, gain=0.1), heads.units)

    def __call__(self, x: Places, given: Conditioning, execution: Execution) -> Places:
        y = self.norm(x, execution) if isinstance(self.norm, GroupNorm) else self.norm(x) if self.norm else x
        keys = [self.key(y, execution)] if self.key else []
        values = [self.value(y, execution)] if self.value else []
        present = None
        if self.text_key and self.text_value:
            assert given.text is not None and given.present is not None
            present = jnp.pad(given.present, ((0, 0), (x.shape[1] if keys else 0, 0)), constant_values=True)
            text = self.text_norm(given.text, execution) if self.text_norm else given.text
            keys.append(self.text_key(text, execution))
            values.append(self.text_value(text, execution))
        key = jnp.concatenate(keys, 1)
        value = jnp.concatenate(values, 1)
        attended = attend_across(self.query(y, execution), key, value, self.num_heads, present, execution)
        return (x + self.out(attended, execution)) / self.divisor


Layer = Convolution | Residual | Condition | SpatialAttention
Groups = list[list[Layer]]
