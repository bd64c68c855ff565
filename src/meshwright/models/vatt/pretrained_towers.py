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
    """An image model whose tokens span several frames, and which sees each such moment of a clip by itself.

    So it starts by computing just what it was trained to. The clip's vector is the mean of the moments' (as in Luo et
    al. 2021), after `times` has weighted each one's features, which lets it tell their order.
    """

    image: VisionTower
    times: Float[Array, "moments embedding"]
    start: HeadStart = static()

    @classmethod
    def blueprint(cls, config: VattConfig, clip: ClipFormat) -> Self:
        start = config.head_start
        assert start.video is not None
        frames, _ = config.video_patch
        axes = Axis("positions", clip.frames // frames), Axis("features", start.video.embedding_width)
        times = weight(*axes, mean=1, std=0 if start.aligned else 0.5, table=True)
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
        num_moments = len(self.times)
        places = image.positions[None, image.config.num_leading :]
        patches = patches.reshape(len(patches) * num_moments, places.shape[1], -1)
        if kept is not None:
            chosen = jnp.repeat(_kept_places(kept, places.shape[1], num_moments), num_moments, 0)
            patches = jnp.take_along_axis(patches, chosen[:, :, None], 1)
            places = places[0, chosen]
        mean, std = (
            np.tile(np.array(each, np.float32), (1, 1, patches.shape[2] // 3))
            for each in (self.start.mean, self.start.std)
        )
        x = image.tokeniser((((patches + 1) / 2 - mean) / std).astype(execution.dtype), execution)
        x = image.run(x + places.astype(x.dtype), None, dropout.repeated(num_moments), execution, True)
        moments = image.embedding(x, None, execution).astype(jnp.float32).reshape(-1, *self.times.shape)
        return (moments * self.times[None]).mean(1, keepdims=True)


def _kept_places(kept: Int[Array, "batch fewer"], num_places: int, num_moments: int) -> Int[Array, "batch fewest"]:
    """DropToken keeps the same places in every moment: the first that come among the tokens that were drawn."""
    count = kept.shape[1]
    is_there = kept[:, :, None] % num_places == jnp.arange(num_places)[None, None]
    first = jnp.where(is_there, jnp.arange(count)[None, :, None], count).min(1)
    return jnp.argsort(first)[:, : max(1, count // num_moments)]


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
