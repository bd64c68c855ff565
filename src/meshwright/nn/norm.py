"""Layer, RMS and L2 norms, always computed in float32."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis

# Gemma stores its scale minus one. `l2` divides by the vector's length plus epsilon (Nguyen and Salazar 2019).
NormKind = Literal["layer", "rms", "rms_from_zero", "l2"]


@module
class Norm:
    weight: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    kind: NormKind = static()
    epsilon: float = static()

    @classmethod
    def blueprint(cls, features: Axis, kind: NormKind, epsilon: float, bias: bool, scalar: bool) -> Self:
        """With `scalar`, all features share one scale and one bias."""
        start = {"rms_from_zero": 0.0, "l2": features.size**0.5}.get(kind, 1.0)
        axis = Axis("scalar", 1) if scalar else features
        return cls(weight(axis, mean=start), weight(axis) if bias else None, kind, epsilon)

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        if self.kind == "l2":
            y /= jnp.linalg.norm(y, axis=-1, keepdims=True) + self.epsilon
        else:
            y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        scale = self.weight.astype(jnp.float32)
        y *= jnp.broadcast_to(scale + 1 if self.kind == "rms_from_zero" else scale, y.shape)
        if self.bias is not None:
            y += jnp.broadcast_to(self.bias.astype(jnp.float32), y.shape)
        return y.astype(x.dtype)


def unit_rms(x: Float[Array, "*batch features"], epsilon: float) -> Float[Array, "*batch features"]:
    """An RMS norm without a scale."""
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)


def layer_norm(width: int) -> Norm:
    return Norm.blueprint(Axis("features", width), "layer", 1e-6, bias=True, scalar=False)
