"""Batch normalisation. Its sums run over the global batch, so a mesh does not change them."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.nn.weights import Arrays, module, weight
from meshwright.parallel.sharding import Axis

SUMMARY = "summary"  # Names what is small to keep for the backward pass, and slow to find again.
_EPSILON = 1e-5


def is_statistic(name: str) -> bool:
    return name.endswith((".mean", ".variance"))


@module
class BatchNorm:
    weight: Float[Array, " features"]
    bias: Float[Array, " features"]
    mean: Float[Array, " features"]
    variance: Float[Array, " features"]

    @classmethod
    def blueprint(cls, features: Axis) -> Self:
        return cls(weight(features, mean=1), weight(features), weight(features), weight(features, mean=1))

    @jax.named_scope("batch_norm")
    def __call__(
        self, x: Float[Array, "batch places features"], present: Float[Array, " batch"] | None, alike: bool = False
    ) -> tuple[Float[Array, "batch places features"], Arrays]:
        """Measures the examples that are `present`, and gives what it found. Without any, uses the stored values.

        Examples that may be much `alike` are centred first. That takes a second pass, but their variance is otherwise
        lost in the rounding of their squares.
        """
        y = x.astype(jnp.float32)
        mean = self.mean
        variance = self.variance
        measured = {}
        if present is not None:
            count = jnp.maximum(present.sum() * x.shape[1], 1)

            def average(values: jax.Array) -> jax.Array:
                return checkpoint_name((values.sum(1) * present[:, None]).sum(0) / count, SUMMARY)

            centre = jax.lax.stop_gradient(average(y)) if alike else None
            y = y if centre is None else y - centre[None, None]
            mean = average(y)
            square = average(jnp.square(y))
            variance = jnp.maximum(square - jnp.square(mean), 0)
            measured = {
                "mean": mean if centre is None else centre + mean,
                "variance": variance * count / jnp.maximum(count - 1, 1),
            }
        scale = self.weight * jax.lax.rsqrt(variance + _EPSILON)
        return (y * scale[None, None] + (self.bias - mean * scale)[None, None]).astype(x.dtype), measured
