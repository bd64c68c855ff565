"""The U-Net: Dhariwal and Nichol's or the Efficient U-Net, as in Imagen (Saharia et al. 2022), or one of diffusers'."""

import functools
import math
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.kernels.attention.plain import HIDDEN_SCORE
from meshwright.kernels.convolution import Grid, NewPlaces, Places, as_grid, as_places
from meshwright.models.imagen.blocks import (
    Condition,
    Conditioning,
    Convolution,
    GroupNorm,
    Groups,
    Layer,
    Residual,
    SpatialAttention,
)
from meshwright.models.imagen.conditioning import (
    WAVES,
    Prompt,
    Small,
    Text,
    TextPool,
    Times,
    level_waves,
    timestep_waves,
)
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.hub_config import DiffusersUNet
from meshwright.models.imagen.hub_layers import activation_named, hub_layers, outer_activation
from meshwright.nn.linear import Linear, linear
from meshwright.nn.mlp import ACTIVATIONS
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

_POOL_HEADS = 4


def _attention(config: UNetConfig, reads_text: bool, level: int, kind: str | None = None) -> list[Layer]:
    width = config.widths[level]
    kind = kind or config.attention[level]
    if kind == "none" or (kind == "text" and not reads_text):
        return []
    inner = width * (2 if config.efficient else 1)
    text_width = config.condition_width if reads_text else None
    return [SpatialAttention.blueprint(width, inner, config.head_width, text_width, kind == "both")]


def _base(config: UNetConfig, inputs: int, reads_text: bool) -> tuple[Groups, list[Layer], Groups]:
    attention = functools.partial(_attention, config, reads_text)
    block = functools.partial(Residual.blueprint, condition_width=config.condition_width)
    last = len(config.widths) - 1
    down: Groups = [[Convolution.blueprint(inputs, config.widths[0])]]
    skips = [config.widths[0]]
    for level, width in enumerate(config.widths):
        for _ in range(config.blocks[level]):
            down.append([block(skips[-1], width), *attention(level)])
            skips.append(width)
        if level < last:
            down.append([block(width, width, resize="down")])
            skips.append(width)
    current = skips[-1]
    up = Groups()
    middle = [block(current, current), *attention(last, "both"), block(current, current)]
    for level, width in reversed(list(enumerate(config.widths))):
        for _ in range(config.blocks[level] + 1):
            up.append([block(current + skips.pop(), width), *attention(level)])
            current = width
        if level:
            up[-1].append(block(width, width, resize="up"))
    return down, middle, up


def _efficient(config: UNetConfig, inputs: int, reads_text: bool) -> tuple[Groups, list[Layer], Groups]:
    def work(level: int) -> list[Layer]:
        width = config.widths[level]
        blocks = [Residual.blueprint(width, width, None)] * config.blocks[level]
        return [Condition.blueprint(width, config.condition_width), *blocks, *_attention(config, reads_text, level)]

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
    down: Groups
    middle: list[Layer]
    up: Groups
    final_norm: GroupNorm
    final: Convolution
    config: UNetConfig = static()
    text_width: int = static()  # Of the encoder's vectors, or 0.
    classes: Float[Array, "classes width"] | None = None
    text_in: Linear | None = None
    # Our own U-Nets pool the text with these,
    text_norm: Norm | None = None
    pool_scores: Linear | None = None
    pool_out: Linear | None = None
    # and DeepFloyd IF's with this. Its second stage has layers of its own for the small image's noise.
    pool: TextPool | None = None
    small_in: Linear | None = None
    small_out: Linear | None = None

    @classmethod
    def blueprint(cls, config: UNetConfig, text_width: int) -> Self:
        embed = Axis("embed", config.condition_width)
        features = Axis("features", config.condition_width)
        classes = weight(Axis("classes", config.num_classes), features, table=True) if config.num_classes else None
        if config.diffusers:
            return cls._from_diffusers(config, config.diffusers.unet, classes)
        num_levels = 2 if config.small_size else 1
        inputs = config.channels * (num_levels + config.self_conditioning)
        text = {
            "text_in": linear(Axis("embed", text_width or 1), features),
            "text_norm": layer_norm(features.size),
            "pool_scores": linear(embed, Axis("features", _POOL_HEADS), bias=False, gain=0.1),
            "pool_out": linear(Axis("embed", _POOL_HEADS * embed.size), features),
        }
        return cls(
            linear(Axis("features", 2 * len(WAVES) * num_levels), features),
            linear(embed, features),
            *(_efficient if config.efficient else _base)(config, inputs, text_width > 0),
            GroupNorm.blueprint(config.widths[0]),
            Convolution.blueprint(config.widths[0], config.channels, gain=0.1),
            config,
            text_width,
            classes,
            **(text if text_width else {}),  # type: ignore[arg-type]
        )

    @classmethod
    def _from_diffusers(cls, config: UNetConfig, hub: DiffusersUNet, classes: jax.Array | None) -> Self:
        width = hub.block_out_channels[0]
        noise_in = linear(Axis("features", width), Axis("features", hub.time_width))
        noise_out = linear(Axis("embed", hub.time_width), Axis("features", hub.time_width))
        layers = hub_layers(hub)
        text_in = pool = None
        if hub.encoder_hid_dim and hub.cross_attention_dim:
            text_in = linear(Axis("embed", hub.encoder_hid_dim), Axis("features", hub.cross_attention_dim))
        if hub.addition_embed_type:
            pool = TextPool.blueprint(hub.text_width, hub.time_width, hub.addition_embed_type_num_heads)
        return cls(
            noise_in,
            noise_out,
            [list(group.values()) for group in layers.down],
            list(layers.middle.values()),
            [list(group.values()) for group in layers.up],
            GroupNorm.blueprint(width, hub.norm_num_groups, hub.norm_eps, outer_activation(hub)),
            Convolution.blueprint(width, hub.out_channels),
            config,
            hub.text_width,
            classes,
            text_in,
            pool=pool,
            small_in=noise_in if hub.enlarges else None,
            small_out=noise_out if hub.enlarges else None,
        )

    def __call__(
        self,
        noisy: Grid,
        times: Times,
        prompt: Prompt,
        small: Small | None,
        estimate: Grid | None,
        execution: Execution,
    ) -> Float[Array, "batch side side outputs"]:
        """Its prediction, and then any learned variance, in float32. `estimate` is for self-conditioning."""
        images = [noisy, *([small.pixels] if small else []), *([estimate] if self.config.self_conditioning else [])]
        x = as_places(jnp.concatenate(images, 3).astype(execution.dtype))  # type: ignore[arg-type]
        if self.config.diffusers:
            hub = self.config.diffusers.unet
            given = self._hub_conditioning(hub, times, prompt, small, execution)
            x = 2 * x - 1 if hub.center_input_sample else x
        else:
            given = self._conditioning([times, small.times] if small else [times], prompt, execution)

        def through(layers: list[Layer], x: Places) -> NewPlaces:
            return functools.reduce(lambda x, layer: _run(layer, x, given, execution), layers, x)

        skips = []
        for group in self.down:
            skips.append(x := through(group, x))
        x = through(self.middle, x)
        for group in self.up:
            skip = skips.pop()
            x = through(group, x + skip * 0.5**0.5 if self.config.efficient else jnp.concatenate([x, skip], 2))
        return as_grid(self.final(self.final_norm(x, execution), None, execution)).astype(jnp.float32)

    def _with_class(self, vector: Float[Array, "batch 1 width"], prompt: Prompt) -> Float[Array, "batch 1 width"]:
        return vector if self.classes is None else vector + self.classes[prompt][:, None].astype(vector.dtype)

    @jax.named_scope("conditioning")
    def _conditioning(self, times: list[Times], prompt: Prompt, execution: Execution) -> Conditioning:
        waves = level_waves(times).astype(execution.dtype)
        noise = self.noise_out(jax.nn.silu(self.noise_in(waves, execution)), execution)
        if not isinstance(prompt, Text):
            return Conditioning(jax.nn.silu(self._with_class(noise, prompt)), None, None)
        assert self.text_in and self.text_norm and self.pool_scores and self.pool_out
        words = self.text_norm(self.text_in(prompt.vectors.astype(execution.dtype), execution))
        scores = jnp.where(
            prompt.present[:, :, None], self.pool_scores(words, execution).astype(jnp.float32), HIDDEN_SCORE
        )
        pooled = jnp.einsum("bwh,bwd->bhd", jax.nn.softmax(scores, 1).astype(words.dtype), words)
        vector = noise + self.pool_out(pooled.reshape(len(words), 1, -1), execution)
        return Conditioning(jax.nn.silu(vector), words, prompt.present)

    @jax.named_scope("conditioning")
    def _hub_conditioning(
        self, hub: DiffusersUNet, times: Times, prompt: Prompt, small: Small | None, execution: Execution
    ) -> Conditioning:
        def embedded(times: Times, first: Linear, second: Linear) -> jax.Array:
            waves = timestep_waves(times, hub).astype(execution.dtype)
            return second(ACTIVATIONS[outer_activation(hub)](first(waves, execution)), execution)

        vector = self._with_class(embedded(times, self.noise_in, self.noise_out), prompt)
        if small and self.small_in and self.small_out:
            vector += embedded(small.times, self.small_in, self.small_out)
        words = present = None
        if isinstance(prompt, Text):
            text = prompt.vectors.astype(execution.dtype)
            vector = vector + self.pool(text, execution) if self.pool else vector
            words = self.text_in(text, execution) if self.text_in else text
            present = prompt.present
        if hub.time_embedding_act_fn:
            vector = ACTIVATIONS[activation_named(hub.time_embedding_act_fn)](vector)
        if not hub.resnet_skip_time_act:
            vector = ACTIVATIONS[activation_named(hub.act_fn)](vector)
        return Conditioning(vector, words, present)

    @property
    def layers(self) -> list[Layer]:
        groups: Groups = [*self.down, self.middle, *self.up, [self.final]]
        return [layer for group in groups for layer in group]

    @property
    def head_dims(self) -> list[int]:
        attending = [layer for layer in self.layers if isinstance(layer, SpatialAttention)]
        return sorted({layer.query.axes[1].width for layer in attending})

    def costs(self, side: int, words: int) -> Iterator[tuple[int, int, int]]:
        """For each layer and one image: its multiply-adds, the values that it is given, and its attention scores."""
        text_layers = [self.text_in, *([self.pool.key, self.pool.value] if self.pool else [])]
        yield words * _size(*text_layers), 0, 0
        for layer in self.layers:
            before = side**2
            resize = getattr(layer, "resize", None)
            side = side // 2 if resize in ("down", "from_corner") else side * 2 if resize else side
            if isinstance(layer, Convolution):
                yield (before if resize == "up" else side**2) * layer.weight.size, before * layer.weight.shape[2], 0
            elif isinstance(layer, Residual):
                size = _size(layer.first, layer.second, layer.shortcut)
                yield side**2 * size, max(before, side**2) * layer.first.weight.shape[2], 0
            elif isinstance(layer, SpatialAttention):
                width, inner = layer.query.weight.shape
                keys = (words if layer.text_key else 0) + (before if layer.key else 0)
                products = before * (_size(layer.query, layer.key, layer.value, layer.out) + 2 * inner * keys)
                products += words * _size(layer.text_key, layer.text_value)
                yield products, before * width, layer.num_heads * before * keys


def _size(*layers: Linear | Convolution | None) -> int:
    return sum(math.prod(layer.weight.shape) for layer in layers if layer)


@functools.partial(jax.jit, static_argnums=3, inline=True)  # Like layers are traced once.
def _run(layer: Layer, x: Places, given: Conditioning, execution: Execution) -> NewPlaces:
    call = functools.partial(type(layer).__call__, execution=execution)
    again = execution.remat == "full" or (execution.remat == "mlp" and isinstance(layer, Residual))
    return execution.constrain((jax.checkpoint(call) if again else call)(layer, x, given), "batch", "seq", "features")
