"""The layers of Imagen's U-Nets. Each takes and gives square images, whose places are listed row by row."""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from meshwright.kernels import winograd
from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.kernels.convolution import TAPS, NewPlaces, Places, as_grid, as_places, convolve, halve
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Resize = Literal["down", "up"] | None


class Conditioning(NamedTuple):
    vector: Float[Array, "batch 1 width"]  # Of the noise levels and the pooled text.
    text: Float[Array, "batch words width"]
    present: Bool[Array, "batch words"]


def doubled(x: Places) -> NewPlaces:
    return as_places(as_grid(x).repeat(2, 1).repeat(2, 2))


@module
class GroupNorm:
    weight: Float[Array, " features"]
    bias: Float[Array, " features"]

    @classmethod
    def blueprint(cls, width: int) -> Self:
        return cls(weight(Axis("features", width), mean=1), weight(Axis("features", width)))

    @jax.named_scope("group_norm")
    def __call__(self, x: Places, modulation: Float[Array, "batch 1 twice"] | None = None) -> Places:
        """32 groups, or fewer that each have four features or more. `modulation` is a scale and then a shift."""
        y = x.astype(jnp.float32)
        width = x.shape[2]
        groups = math.gcd(32, width // math.gcd(4, width))
        mean, square = (
            each.mean(1).reshape(len(x), 1, groups, -1).mean(3).repeat(width // groups, 2)
            for each in (y, jnp.square(y))
        )
        scale = self.weight[None, None] * jax.lax.rsqrt(jnp.maximum(square - jnp.square(mean), 0) + 1e-5)
        shift = self.bias[None, None] - mean * scale
        if modulation is not None:
            gain, offset = jnp.split(modulation.astype(jnp.float32), 2, 2)
            scale = scale * (1 + gain)
            shift = shift * (1 + gain) + offset
        return (y * scale + shift).astype(x.dtype)


@module
class Convolution:
    """3x3. To go `down` it strides. To go `up` it runs on the small side, and each place gives four."""

    weight: Float[Array, "3 3 inputs outputs"]
    bias: Float[Array, " outputs"]
    resize: Resize = static(default=None)

    @classmethod
    def blueprint(
        cls, inputs: int, outputs: int, resize: Resize = None, gain: float = 1, closing: bool = False
    ) -> Self:
        """A `closing` one reads what the `model` axis has split, and sums it."""
        names = ("mlp", "embed") if closing else ("embed", "mlp")
        into = Axis(names[0], inputs)
        out = Axis(names[1], outputs * (4 if resize == "up" else 1))
        return cls(weight(*TAPS, into, out, std=gain * (9 * inputs) ** -0.5), weight(out), resize)

    def __call__(self, x: Places, _: Conditioning | None, execution: Execution) -> NewPlaces:
        side = math.isqrt(x.shape[1])
        if self.resize != "down" and winograd.pays(side, self.weight, x.dtype, execution.platform):
            x = as_places(winograd.convolve(as_grid(x), self.weight.astype(x.dtype)))
        else:
            x = convolve(x, self.weight, 2 if self.resize == "down" else 1, execution.platform)
        x += self.bias.astype(x.dtype)[None, None]
        if self.resize == "up":
            x = x.reshape(len(x), side, side, 2, -1).swapaxes(2, 3).reshape(len(x), 4 * side**2, -1)
        return x


@module
class Residual:
    """BigGAN's block, whose second norm is modulated, or without `modulate` the Efficient U-Net's."""

    first_norm: GroupNorm
    first: Convolution
    modulate: Linear | None
    second_norm: GroupNorm
    second: Convolution
    shortcut: Linear | None
    resize: Resize = static()

    @classmethod
    def blueprint(cls, inputs: int, outputs: int, condition_width: int | None, resize: Resize = None) -> Self:
        condition = condition_width and Axis("embed", condition_width)
        return cls(
            GroupNorm.blueprint(inputs),
            Convolution.blueprint(inputs, outputs),
            linear(condition, Axis("features", 2 * outputs)) if condition else None,
            GroupNorm.blueprint(outputs),
            Convolution.blueprint(outputs, outputs, gain=0.1, closing=True),
            linear(Axis("embed", inputs), Axis("features", outputs)) if inputs != outputs or not condition else None,
            resize,
        )

    def __call__(self, x: Places, given: Conditioning, execution: Execution) -> NewPlaces:
        y = jax.nn.silu(self.first_norm(x))
        if self.resize:
            x, y = (halve(each, "average") if self.resize == "down" else doubled(each) for each in (x, y))
        y = self.second_norm(
            self.first(y, None, execution), self.modulate(given.vector, execution) if self.modulate else None
        )
        return self.second(jax.nn.silu(y), None, execution) + (self.shortcut(x, execution) if self.shortcut else x)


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
    """The text's keys and values join the image's own, if it has any."""

    norm: Norm
    query: Linear
    key: Linear | None
    value: Linear | None
    text_key: Linear
    text_value: Linear
    out: Linear
    num_heads: int = static()

    @classmethod
    def blueprint(cls, width: int, inner: int, head_width: int, text_width: int, to_self: bool) -> Self:
        embed = Axis("embed", width)
        heads = Axis("heads", inner // head_width, head_width)
        own = linear(embed, heads, bias=False)
        text = linear(Axis("embed", text_width), heads, bias=False)
        mine = own if to_self else None
        return cls(layer_norm(width), own, mine, mine, text, text, linear(heads, embed, gain=0.1), heads.units)

    def __call__(self, x: Places, given: Conditioning, execution: Execution) -> Places:
        y = self.norm(x)
        present = given.present
        key = self.text_key(given.text, execution)
        value = self.text_value(given.text, execution)
        if self.key and self.value:
            key, value = (
                jnp.concatenate([own(y, execution), each], 1) for own, each in ((self.key, key), (self.value, value))
            )
            present = jnp.pad(present, ((0, 0), (x.shape[1], 0)), constant_values=True)
        return x + self.out(attend_all(self.query(y, execution), key, value, self.num_heads, present), execution)


Layer = Convolution | Residual | Condition | SpatialAttention
