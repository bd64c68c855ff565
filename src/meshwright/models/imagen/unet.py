"""Imagen's U-Nets (Saharia et al. 2022): Dhariwal and Nichol's for the base, and the Efficient U-Net to enlarge."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from meshwright.kernels.attention.plain import HIDDEN_SCORE
from meshwright.kernels.convolution import Grid, NewPlaces, Places, as_grid, as_places
from meshwright.models.imagen.blocks import (
    Condition,
    Conditioning,
    Convolution,
    GroupNorm,
    Layer,
    Residual,
    SpatialAttention,
)
from meshwright.models.imagen.config import UNetConfig
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import module, static
from meshwright.parallel.sharding import Axis, Execution

_WAVES = np.geomspace(0.05, 20, 32, dtype=np.float32)  # Radians for each unit of log signal-to-noise ratio.
_POOL_HEADS = 4
Groups = list[list[Layer]]


class Text(NamedTuple):
    """A dropped text is one word of zeros."""

    vectors: Float[Array, "batch words text_width"]
    present: Bool[Array, "batch words"]


class Small(NamedTuple):
    """The image to enlarge, noised and already of the large one's size."""

    pixels: Grid
    log_snr: Float[Array, " batch"]


def _attention(config: UNetConfig, level: int, kind: str | None = None) -> list[Layer]:
    width = config.widths[level]
    kind = kind or config.attention[level]
    if kind == "none":
        return []
    inner = width * (2 if config.efficient else 1)
    return [SpatialAttention.blueprint(width, inner, config.head_width, config.condition_width, kind == "both")]


def _base(config: UNetConfig, inputs: int) -> tuple[Groups, list[Layer], Groups]:
    block = functools.partial(Residual.blueprint, condition_width=config.condition_width)
    last = len(config.widths) - 1
    down: Groups = [[Convolution.blueprint(inputs, config.widths[0])]]
    skips = [config.widths[0]]
    for level, width in enumerate(config.widths):
        for _ in range(config.blocks[level]):
            down.append([block(skips[-1], width), *_attention(config, level)])
            skips.append(width)
        if level < last:
            down.append([block(width, width, resize="down")])
            skips.append(width)
    current = skips[-1]
    up = Groups()
    middle = [block(current, current), *_attention(config, last, "both"), block(current, current)]
    for level, width in reversed(list(enumerate(config.widths))):
        for _ in range(config.blocks[level] + 1):
            up.append([block(current + skips.pop(), width), *_attention(config, level)])
            current = width
        if level:
            up[-1].append(block(width, width, resize="up"))
    return down, middle, up


def _efficient(config: UNetConfig, inputs: int) -> tuple[Groups, list[Layer], Groups]:
    def work(level: int) -> list[Layer]:
        width = config.widths[level]
        blocks = [Residual.blueprint(width, width, None)] * config.blocks[level]
        return [Condition.blueprint(width, config.condition_width), *blocks, *_attention(config, level)]

    above = (config.widths[0], *config.widths)
    levels = range(len(config.widths))
    down = [[Convolution.blueprint(above[each], above[each + 1], "down"), *work(each)] for each in levels]
    up = [[*work(each), Convolution.blueprint(above[each + 1], above[each], "up")] for each in reversed(levels)]
    return [[Convolution.blueprint(inputs, above[0])], *down[:-1]], down[-1] + up[0], [*up[1:], []]


@module
class UNet:
    """What each group of `down` gives is kept, and joined to the input of its mirror image in `up`."""

    noise_in: Linear
    noise_out: Linear
    text_in: Linear
    text_norm: Norm
    pool_scores: Linear
    pool_out: Linear
    down: Groups
    middle: list[Layer]
    up: Groups
    final_norm: GroupNorm
    final: Convolution
    config: UNetConfig = static()

    @classmethod
    def blueprint(cls, config: UNetConfig, text_width: int) -> Self:
        width = config.condition_width
        images = 2 if config.small_size else 1
        embed = Axis("embed", width)
        features = Axis("features", width)
        return cls(
            linear(Axis("features", 2 * len(_WAVES) * images), features),
            linear(embed, features),
            linear(Axis("embed", text_width), features),
            layer_norm(width),
            linear(embed, Axis("features", _POOL_HEADS), bias=False, gain=0.1),
            linear(Axis("embed", _POOL_HEADS * width), features),
            *(_efficient if config.efficient else _base)(config, 3 * images),
            GroupNorm.blueprint(config.widths[0]),
            Convolution.blueprint(config.widths[0], 3, gain=0.1),
            config,
        )

    def __call__(
        self, noisy: Grid, log_snr: Float[Array, " batch"], text: Text, small: Small | None, execution: Execution
    ) -> Grid:
        """The noise or `v`, in float32."""
        given = self._conditioning([log_snr, small.log_snr] if small else [log_snr], text, execution)
        x = as_places((jnp.concatenate([noisy, small.pixels], 3) if small else noisy).astype(execution.dtype))

        def through(layers: list[Layer], x: Places) -> NewPlaces:
            return functools.reduce(lambda x, layer: _run(layer, x, given, execution), layers, x)

        skips = []
        for group in self.down:
            skips.append(x := through(group, x))
        x = through(self.middle, x)
        for group in self.up:
            skip = skips.pop()
            x = through(group, x + skip * 0.5**0.5 if self.config.efficient else jnp.concatenate([x, skip], 2))
        return as_grid(self.final(jax.nn.silu(self.final_norm(x)), None, execution)).astype(jnp.float32)

    @jax.named_scope("conditioning")
    def _conditioning(self, levels: list[jax.Array], text: Text, execution: Execution) -> Conditioning:
        angles = jnp.concatenate([each[:, None, None] * _WAVES[None, None] for each in levels], 2)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 2).astype(execution.dtype)
        noise = self.noise_out(jax.nn.silu(self.noise_in(waves, execution)), execution)
        words = self.text_norm(self.text_in(text.vectors.astype(execution.dtype), execution))
        scores = jnp.where(
            text.present[:, :, None], self.pool_scores(words, execution).astype(jnp.float32), HIDDEN_SCORE
        )
        pooled = jnp.einsum("bwh,bwd->bhd", jax.nn.softmax(scores, 1).astype(words.dtype), words)
        vector = noise + self.pool_out(pooled.reshape(len(words), 1, -1), execution)
        return Conditioning(jax.nn.silu(vector), words, text.present)

    def costs(self, side: int, words: int) -> Iterator[tuple[int, int, int]]:
        """For each layer and one image: its multiply-adds, the values that it is given, and its attention scores."""
        yield words * self.text_in.weight.size, 0, 0
        groups: Groups = [*self.down, self.middle, *self.up, [self.final]]
        for layer in (each for group in groups for each in group):
            before = side**2
            resize = getattr(layer, "resize", None)
            side = side // 2 if resize == "down" else side * 2 if resize == "up" else side
            if isinstance(layer, Convolution):
                yield min(before, side**2) * layer.weight.size, before * layer.weight.shape[2], 0
            elif isinstance(layer, Residual):
                parts = [layer.first, layer.second, layer.shortcut]
                size = sum(each.weight.size for each in parts if isinstance(each, Convolution | Linear))
                yield side**2 * size, max(before, side**2) * layer.first.weight.shape[2], 0
            elif isinstance(layer, SpatialAttention):
                width, inner = layer.query.weight.shape
                keys = words + (before if layer.key else 0)
                products = before * inner * (width * (4 if layer.key else 2) + 2 * keys)
                yield products + 2 * words * layer.text_key.weight.size, before * width, layer.num_heads * before * keys


@functools.partial(jax.jit, static_argnums=3, inline=True)  # Like layers are traced once.
def _run(layer: Layer, x: Places, given: Conditioning, execution: Execution) -> NewPlaces:
    call = functools.partial(type(layer).__call__, execution=execution)
    again = execution.remat == "full" or (execution.remat == "mlp" and isinstance(layer, Residual))
    return execution.constrain((jax.checkpoint(call) if again else call)(layer, x, given), "batch", "seq", "features")
