"""What X-CLIP (Ni et al. 2022) adds to CLIP: messages between frames, their integration, and video-specific prompts."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.models.vit import layers
from meshwright.models.vit.config import StackShape, VitConfig
from meshwright.models.vit.layers import CrossAttention, ResidualMlp
from meshwright.nn.encoder import AttentionMask, Dropout, Dropping, EncoderBlock, run_blocks, scaled
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution


@module
class CrossFrameBlock:
    """Each frame's class token makes a message. A clip's messages attend to each other, and then join their frames."""

    message: Linear
    message_norm: Norm
    exchange: CrossAttention
    within: EncoderBlock
    num_frames: int = static()

    @classmethod
    def blueprint(cls, within: EncoderBlock, shape: StackShape, num_frames: int) -> Self:
        return cls(
            linear(Axis("embed", shape.width), Axis("features", shape.width)),
            layers.norm(shape.width, shape.epsilon),
            CrossAttention.blueprint(shape.width, shape.heads),
            within,
            num_frames,
        )

    def __call__(
        self, x: Hidden, mask: AttentionMask, dropout: Dropping, execution: Execution, first_only: bool
    ) -> Hidden:
        """The batch is of frames, clip by clip. The prompts read every token, so it never gives the first only."""
        messages = self.message(x[:, 0].reshape(-1, self.num_frames, x.shape[2]), execution)
        normed = self.message_norm(messages)
        messages += self.exchange(normed, normed, None, execution)
        return self.within(jnp.concatenate([x, messages.reshape(len(x), 1, -1)], 1), mask, dropout, execution)[:, :-1]


@module
class PromptLayer:
    norm: Norm
    attention: CrossAttention
    mlp: ResidualMlp


@module
class VideoHead:
    positions: Float[Array, "frames width"]
    integration: list[EncoderBlock]
    patch_norm: Norm
    patch_projection: Linear
    context_norm: Norm
    prompt_layers: list[PromptLayer]
    prompt_gain: Float[Array, " width"]

    @classmethod
    def blueprint(cls, config: VitConfig) -> Self:
        video = config.video
        assert video is not None and config.text is not None
        width = config.embedding_width
        epsilon = config.text.epsilon
        prompt_layer = PromptLayer(
            layers.norm(width, epsilon),
            CrossAttention.blueprint(width, video.prompt_heads, qkv_bias=False),
            ResidualMlp.blueprint(width, 4 * width, video.prompt_activation, epsilon),
        )
        return cls(
            weight(Axis("positions", video.frames), Axis("features", width), std=0.02, table=True),
            [layers.block(video.integration)] * video.integration.layers,
            layers.norm(config.vision.width, config.vision.epsilon),
            linear(Axis("embed", config.vision.width), Axis("features", width), bias=False),
            layers.norm(width, config.vision.epsilon),
            [prompt_layer] * video.prompt_layers,
            weight(Axis("features", width), mean=0.1),
        )

    def integrate(
        self, frames: Float[Array, "batch frames width"], execution: Execution
    ) -> Float[Array, "batch width"]:
        x = frames + self.positions[None].astype(frames.dtype)
        dropouts = [Dropout()] * len(self.integration)
        return (run_blocks(self.integration, x, (None, None), dropouts, execution) + frames).mean(1)

    def context(
        self, patches: Float[Array, "batch frames places hidden"], execution: Execution
    ) -> Float[Array, "batch places width"]:
        """What the prompts read of a clip."""
        return self.patch_projection(self.patch_norm(patches).mean(1), execution)

    def prompted(
        self, texts: Float[Array, "texts width"], context: Float[Array, "batch places width"], execution: Execution
    ) -> Float[Array, "batch texts width"]:
        """Each text's vector, as each clip changes it."""
        given = jnp.broadcast_to(texts.astype(execution.dtype), (len(context), *texts.shape))
        context = self.context_norm(context.astype(execution.dtype))
        x = given
        for layer in self.prompt_layers:
            x = layer.mlp(x + layer.attention(layer.norm(x), context, None, execution), execution)
        return given + scaled(x, self.prompt_gain)
