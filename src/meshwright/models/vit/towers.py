"""The towers that turn an image or a sentence into a vector."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from meshwright.models.vit import layers
from meshwright.models.vit.config import VitConfig
from meshwright.models.vit.layers import CrossAttention, ResidualMlp
from meshwright.models.vit.positions import positions_in_grids
from meshwright.models.vit.video import CrossFrameBlock
from meshwright.nn.encoder import Dropout, Dropping, EncoderBlock, run_blocks
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Present = Bool[Array, "batch seq"] | None
Vector = Float[Array, "batch 1 width"]


def _table(length: int, width: int) -> Float[Array, "places width"]:
    return weight(Axis("positions", length), Axis("features", width), std=0.02, table=True)


@module
class AttentionPool:
    """SigLIP's: one learned query attends to all the tokens."""

    probe: Float[Array, " width"]
    attention: CrossAttention
    mlp: ResidualMlp

    def __call__(self, x: Hidden, present: Present, execution: Execution) -> Vector:
        query = jnp.broadcast_to(self.probe.astype(x.dtype), (len(x), 1, x.shape[2]))
        return self.mlp(self.attention(query, x, present, execution), execution)


@module
class VisionTower:
    tokeniser: Linear
    leading: Float[Array, " width"] | None
    positions: Float[Array, "places width"]  # The class token's comes first.
    first_norm: Norm | None
    blocks: list[EncoderBlock | CrossFrameBlock]
    norm: Norm
    pool: AttentionPool | None
    projection: Linear | None
    config: VitConfig = static()

    @classmethod
    def blueprint(cls, config: VitConfig, image_size: int, frames_per_token: int = 1) -> Self:
        shape = config.vision
        embed = Axis("embed", shape.width)
        vector = weight(Axis("features", shape.width), std=0.02)
        side = shape.position_side or image_size // shape.patch_size
        block = layers.block(shape, qkv_bias=shape.qkv_bias, gated=shape.gated, gains=config.kind == "dinov2")
        pool = AttentionPool(
            vector,
            CrossAttention.blueprint(shape.width, shape.heads),
            ResidualMlp.blueprint(shape.width, shape.mlp, shape.activation, shape.epsilon),
        )
        projection = linear(embed, Axis("features", config.embedding_width), bias=False)
        return cls(
            linear(Axis("features", frames_per_token * shape.patch_size**2 * 3), embed, bias=not config.is_clip),
            vector if config.num_leading else None,
            _table(config.num_leading + side**2, shape.width),
            layers.norm(shape.width, shape.epsilon) if config.is_clip else None,
            [CrossFrameBlock.blueprint(block, shape, config.video.frames) if config.video else block] * shape.layers,
            layers.norm(shape.width, shape.epsilon),
            pool if shape.pooled else None,
            projection if config.is_clip and config.projection else None,
            config,
        )

    def __call__(
        self,
        pixels: Float[Array, "batch side side 3"],
        grids: Int[Array, "batch 2"] | None,
        dropout: Dropping,
        execution: Execution,
        first_only: bool,
    ) -> tuple[Float[Array, "batch tokens width"], Bool[Array, "batch tokens"] | None]:
        """The last block's output, and which of its tokens are not padding."""
        patch = self.config.vision.patch_size
        side = pixels.shape[1] // patch
        squares = pixels[:, : side * patch, : side * patch].reshape(len(pixels), side, patch, side, patch * 3)
        patches = squares.swapaxes(2, 3).reshape(len(pixels), side**2, -1)
        x = self.tokeniser(patches.astype(execution.dtype), execution)
        if grids is None:
            present = None
            x += self.positions[None, self.config.num_leading :].astype(x.dtype)
        else:
            present = jnp.arange(side**2)[None] < grids.prod(1, keepdims=True)
            x += positions_in_grids(self.positions, grids, side**2).astype(x.dtype)
        return self.run(x, present, dropout, execution, first_only), present

    def run(
        self, x: Hidden, present: Present, dropout: Dropping, execution: Execution, first_only: bool
    ) -> Float[Array, "batch tokens width"]:
        """From the patches' tokens, which have their positions."""
        if self.leading is not None:
            leading = (self.leading + self.positions[0]).astype(x.dtype)
            x = jnp.concatenate([jnp.broadcast_to(leading, (len(x), 1, x.shape[2])), x], 1)
        x = execution.constrain(self.first_norm(x) if self.first_norm else x, "batch", "seq", "features")
        dropouts = [dropout.at(index) for index in range(len(self.blocks))]
        return run_blocks(self.blocks, x, (present, None), dropouts, execution, first_only and self.leading is not None)

    def embedding(self, x: Hidden, present: Present, execution: Execution) -> Float[Array, "batch 1 embedding"]:
        if self.pool:
            return self.pool(self.norm(x), present, execution)
        if self.leading is None:
            return mean_token(self.norm(x), present)
        first = self.norm(x[:, :1])
        return self.projection(first, execution) if self.projection else first

    def features(self, x: Hidden, present: Present) -> Float[Array, "batch 1 features"]:
        """What a classifier's head reads, as in transformers."""
        if self.config.is_clip:
            return mean_token(x[:, 1:], None)
        x = self.norm(x)
        if self.config.kind == "dinov2":
            return jnp.concatenate([x[:, :1], mean_token(x[:, 1:], None)], 2)
        return mean_token(x, present) if self.config.is_siglip else x[:, :1]


def mean_token(x: Hidden, present: Present) -> Vector:
    if present is None:
        return x.mean(1, keepdims=True)
    shares = present.astype(jnp.float32)[..., None]
    return ((x.astype(jnp.float32) * shares).sum(1) / jnp.maximum(shares.sum(1), 1))[:, None].astype(x.dtype)


@module
class TextTower:
    """CLIP's is causal, and is read at the end of the sentence. SigLIP's sees its padding, and is read at the last."""

    words: Float[Array, "vocab width"]
    positions: Float[Array, "places width"]
    blocks: list[EncoderBlock]
    norm: Norm
    projection: Linear
    config: VitConfig = static()

    @classmethod
    def blueprint(cls, config: VitConfig) -> Self:
        shape = config.text
        assert shape is not None
        embed = Axis("embed", shape.width)
        return cls(
            weight(Axis("vocab", shape.vocab_size), embed, std=0.02, table=True),
            _table(shape.length, shape.width),
            [layers.block(shape, causal=config.is_clip)] * shape.layers,
            layers.norm(shape.width, shape.epsilon),
            linear(embed, Axis("features", config.embedding_width), bias=config.is_siglip),
            config,
        )

    @jax.named_scope("text")
    def __call__(self, tokens: Int[Array, "batch seq"], execution: Execution) -> Float[Array, "batch 1 embedding"]:
        x = (self.words[tokens] + self.positions[None]).astype(execution.dtype)
        x = execution.constrain(x, "batch", "seq", "features")
        x = run_blocks(self.blocks, x, (None, None), [Dropout()] * len(self.blocks), execution)
        return self.projection(self.norm(self._at_end(x, tokens) if self.config.is_clip else x[:, -1:]), execution)

    def _at_end(self, x: Hidden, tokens: Int[Array, "batch seq"]) -> Vector:
        assert self.config.text is not None
        end = self.config.text.end_token
        places = (tokens if end is None else (tokens == end).astype(jnp.int32)).argmax(1)
        is_end = np.arange(tokens.shape[1], dtype=np.int32)[None] == places[:, None]
        return (x * is_end.astype(x.dtype)[..., None]).sum(1, keepdims=True)
