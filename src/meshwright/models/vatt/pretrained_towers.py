"""Towers that are made of pretrained encoders, and that stand in for VATT's own."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshwright.config.contrastive import ClipFormat
from meshwright.models.t5.model import T5Encoder
from meshwright.models.vatt.config import HeadStart, VattConfig
from meshwright.models.vit.towers import TextTower, VisionTower, mean_token
from meshwright.nn.encoder import Dropout
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution


@module
class InflatedTower:
    """An image model whose tokens span several frames and all see each other, as in ViViT (Arnab et al. 2021)."""

    image: VisionTower
    times: Float[Array, "places width"]
    start: HeadStart = static()

    @classmethod
    def blueprint(cls, config: VattConfig, clip: ClipFormat) -> Self:
        start = config.head_start
        assert start.video is not None
        frames, _ = config.video_patch
        times = weight(Axis("positions", clip.frames // frames), Axis("features", start.video.vision.width), table=True)
        return cls(VisionTower.blueprint(start.video, clip.image_size, frames), times, start)

    @property
    def tokenising_size(self) -> int:
        return self.image.tokeniser.weight.size

    def __call__(
        self,
        patches: Float[Array, "batch seq values"],
        kept: Int[Array, "batch fewer"] | None,
        shared: Any,
        dropout: Dropout,
        execution: Execution,
    ) -> Float[Array, "batch 1 width"]:
        image = self.image
        patches = patches if kept is None else jnp.take_along_axis(patches, kept[:, :, None], 1)
        mean, std = (
            np.tile(np.array(each, np.float32), (1, 1, patches.shape[2] // 3))
            for each in (self.start.mean, self.start.std)
        )
        x = image.tokeniser((((patches + 1) / 2 - mean) / std).astype(execution.dtype), execution)
        places = self.times[:, None] + image.positions[None, image.config.num_leading :]
        places = places.reshape(-1, places.shape[2]).astype(x.dtype)
        x += places[None] if kept is None else places[kept]
        return image.embedding(image.run(x, None, dropout, execution, True), None, execution).astype(jnp.float32)


@module
class SentenceTower:
    """A frozen text encoder. It takes each token's id plus one, since 0 is padding here as in VATT's own tower."""

    encoder: TextTower | T5Encoder
    tokenising_size = 0

    @classmethod
    def blueprint(cls, start: HeadStart) -> Self:
        if start.t5:
            return cls(T5Encoder.blueprint(start.t5))
        assert start.text is not None
        return cls(TextTower.blueprint(start.text))

    def __call__(
        self, tokens: Int[Array, "batch seq"], kept: None, shared: Any, dropout: Dropout, execution: Execution
    ) -> Float[Array, "batch 1 width"]:
        ids = jnp.maximum(tokens - 1, 0)
        if isinstance(self.encoder, T5Encoder):
            return mean_token(self.encoder(ids, tokens > 0, execution), tokens > 0)
        return self.encoder(ids, execution).astype(jnp.float32)
