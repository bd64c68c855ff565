"""Layer norm and RMS norm, always computed in float32."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.layers.weights import module, static, weight
from meshwright.runtime.sharding import Axis

# Gemma stores its scale minus one.
NormKind = Literal["layer", "rms", "rms_from_zero"]


@module
class Norm:
    weight: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    kind: NormKind = static()
    epsilon: float = static()

    @classmethod
    def blueprint(cls, features: Axis, kind: NormKind, epsilon: float) -> Self:
        scale = weight(features, mean=0.0 if kind == "rms_from_zero" else 1.0)
        return cls(scale, weight(features) if kind == "layer" else None, kind, epsilon)

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        scale = self.weight.astype(jnp.float32)
        y *= jnp.broadcast_to(scale + 1 if self.kind == "rms_from_zero" else scale, y.shape)
        if self.bias is not None:
            y += jnp.broadcast_to(self.bias.astype(jnp.float32), y.shape)
        return y.astype(x.dtype)
