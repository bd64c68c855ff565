"""What a U-Net is told beside the noisy image, and the layers that make one vector of it."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.kernels.convolution import Grid
from meshwright.models.imagen.hub_config import DiffusersUNet
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Times = Float[Array, " batch"]  # Log signal-to-noise ratios or, for a model from diffusers, timesteps.
WAVES = np.geomspace(0.05, 20, 32, dtype=np.float32)  # Radians for each unit of log signal-to-noise ratio.


class Text(NamedTuple):
    vectors: Float[Array, "batch words text_width"]
    present: Bool[Array, "batch words"]


Prompt = Text | Int[Array, " batch"] | None  # A text, the number of a class, or nothing.


class Small(NamedTuple):
    """The image to enlarge, noised and already of the large one's size."""

    pixels: Grid
    times: Times


def level_waves(times: list[Times]) -> Float[Array, "batch 1 waves"]:
    angles = jnp.concatenate([each[:, None, None] * WAVES[None, None] for each in times], 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 2)


def timestep_waves(times: Times, config: DiffusersUNet) -> Float[Array, "batch 1 waves"]:
    """The exponents are rounded as diffusers rounds them, since a timestep magnifies any difference a thousandfold."""
    half = config.block_out_channels[0] // 2
    exponents = np.float32(-np.log(10_000)) * np.arange(half, dtype=np.float32) / np.float32(half - config.freq_shift)
    angles = times[:, None, None] * np.exp(exponents.astype(np.float64)).astype(np.float32)[None, None]
    waves = [jnp.sin(angles), jnp.cos(angles)]
    return jnp.concatenate(waves[::-1] if config.flip_sin_to_cos else waves, 2)


@module
class TextPool:
    """DeepFloyd IF's summary of a text: the mean of its tokens attends to them all, padding included."""

    norm: Norm
    position: Float[Array, " text_width"]
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    out_norm: Norm
    num_heads: int = static()

    @classmethod
    def blueprint(cls, text_width: int, width: int, num_heads: int) -> Self:
        def norm(size: int) -> Norm:
            return Norm.blueprint(Axis("features", size), "layer", 1e-5, bias=True, scalar=False)

        heads = Axis("heads", num_heads, text_width // num_heads)
        reader = linear(Axis("embed", text_width), heads)
        position = weight(Axis("features", text_width))
        out = linear(heads, Axis("embed", width))
        return cls(norm(text_width), position, reader, reader, reader, out, norm(width), num_heads)

    def __call__(
        self, text: Float[Array, "batch words text_width"], execution: Execution
    ) -> Float[Array, "batch 1 width"]:
        text = self.norm(text)
        summary = text.mean(1, keepdims=True) + self.position.astype(text.dtype)[None, None]
        both = jnp.concatenate([summary, text], 1)
        query = self.query(summary, execution)
        pooled = attend_all(query, self.key(both, execution), self.value(both, execution), self.num_heads)
        return self.out_norm(self.out(pooled, execution))
