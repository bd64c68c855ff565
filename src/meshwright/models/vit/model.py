"""A vision tower, with a classifier's head, or with a text tower and the scale of their similarities."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels.tuning import Tuning
from meshwright.models.vit.config import VitConfig
from meshwright.models.vit.towers import TextTower, VisionTower
from meshwright.models.vit.video import VideoHead
from meshwright.nn import encoder_costs
from meshwright.nn.encoder import Dropout, DropPath
from meshwright.nn.encoder_costs import EncoderPass
from meshwright.nn.linear import Linear
from meshwright.nn.losses import unit
from meshwright.nn.weights import Arrays, module, static, weight
from meshwright.parallel.sharding import Axis, Execution, Remat


@module
class Vit:
    vision: VisionTower
    head: Linear | None
    text: TextTower | None
    video: VideoHead | None
    logit_scale: Float[Array, " 1"] | None  # Its logarithm.
    logit_bias: Float[Array, " 1"] | None
    config: VitConfig = static()
    image_size: int = static()

    @classmethod
    def blueprint(cls, config: VitConfig, image_size: int, num_classes: int) -> Self:
        features = Axis("embed", config.vision.width * (2 if config.kind == "dinov2" else 1))
        scalar = weight(Axis("scalar", 1))
        return cls(
            VisionTower.blueprint(config, image_size),
            Linear.blueprint(features, Axis("classes", num_classes), bias=True, std=1e-3) if num_classes else None,
            TextTower.blueprint(config) if config.text else None,
            VideoHead.blueprint(config) if config.video else None,
            scalar if config.text else None,
            scalar if config.text and config.is_siglip else None,
            config,
            image_size,
        )

    @property
    def _reads_first_only(self) -> bool:
        return not self.config.video and (self.head is None or self.config.kind == "vit")

    def classify(
        self, inputs: Arrays, execution: Execution, present: jax.Array | None = None, kept: jax.Array | None = None
    ) -> tuple[Float[Array, "batch classes"], Arrays]:
        """It has no batch statistics to give. `kept` has stochastic depth's factor for each block and branch."""
        return self.outputs(inputs, execution, kept)["logits"], {}

    def outputs(self, inputs: Arrays, execution: Execution, kept: jax.Array | None = None) -> Arrays:
        if self.video:
            return self._of_clips(self.video, inputs["pixels"], execution)
        dropout = Dropout() if kept is None else DropPath(kept)
        x, present = self.vision(inputs["pixels"], inputs.get("grids"), dropout, execution, self._reads_first_only)
        if self.head is None:
            embedding = self.vision.embedding(x, present, execution)[:, 0].astype(jnp.float32)
            return {"images": unit(embedding), "features": embedding}
        features = self.vision.features(x, present).astype(jnp.float32)
        logits = self.head(features, execution)[:, 0]
        return {"logits": logits, "images": features[:, 0, : self.config.vision.width], "features": features[:, 0]}

    def _of_clips(
        self, video: VideoHead, pixels: Float[Array, "batch frames side side 3"], execution: Execution
    ) -> Arrays:
        clips = pixels.shape[:2]
        x, _ = self.vision(pixels.reshape(-1, *pixels.shape[2:]), None, Dropout(), execution, False)
        frames = self.vision.embedding(x, None, execution).reshape(*clips, -1)
        return {
            "video_for_text": unit(video.integrate(frames, execution).astype(jnp.float32)),
            "context": video.context(x[:, 1:].reshape(*clips, -1, x.shape[2]), execution),
        }

    def embed_text(self, tokens: Int[Array, "batch seq"], execution: Execution) -> Float[Array, "batch width"]:
        assert self.text is not None
        return self.text(tokens, execution)[:, 0].astype(jnp.float32)

    def logit_terms(self) -> tuple[jax.Array, jax.Array]:
        """What a cosine is multiplied by, and what is then added."""
        assert self.logit_scale is not None
        return jnp.exp(self.logit_scale[0]), jnp.float32(0) if self.logit_bias is None else self.logit_bias[0]

    def match(
        self, outputs: Arrays, texts: Float[Array, "texts width"], execution: Execution
    ) -> Float[Array, "batch texts"]:
        """The logits of what `outputs` gave, for what `embed_text` gave."""
        if self.video:
            prompted = unit(self.video.prompted(texts, outputs["context"], execution).astype(jnp.float32))
            cosines = (outputs["video_for_text"][:, None] * prompted).sum(2)
        else:
            cosines = jnp.matmul(outputs["images"], unit(texts).T, precision="highest")
        scale, bias = self.logit_terms()
        return scale * cosines + bias

    @property
    def num_blocks(self) -> int:
        return self.config.vision.layers

    def passes(self, trains_vision: bool = True, trains_text: bool = True) -> list[EncoderPass]:
        config = self.config
        length = (self.image_size // config.vision.patch_size) ** 2 + config.num_leading
        frames = config.video.frames if config.video else 1
        first_only = self._reads_first_only and not config.is_siglip
        vision = EncoderPass(config.vision, length, frames, first_only, trains_vision)
        return [vision, EncoderPass(config.text, config.text.length, trained=trains_text)] if config.text else [vision]

    @property
    def multiply_adds(self) -> int:
        """Of one example's forward pass."""
        passes = self.passes()
        tokenising = passes[0].length * passes[0].count * self.vision.tokeniser.weight.size
        return tokenising + sum(each.multiply_adds for each in passes)

    def summed_values(self, remat: Remat) -> int:
        return encoder_costs.summed_values(self.passes(), remat)

    def activation_bytes(self, model_shards: int, remat: Remat, value_bytes: int, trains_backbone: bool) -> int:
        """Of one example, with its pixels in float32."""
        passes = self.passes(trains_backbone, trains_backbone)
        pixels = passes[0].count * 3 * self.image_size**2
        return encoder_costs.activation_bytes(passes, model_shards, remat, value_bytes) + 9 * pixels

    def images_at_once(self, tuning: Tuning) -> int:
        vision = self.passes()[0]
        return tuning.tokens_per_device // (vision.length * vision.count)
