"""Gemma 4's per-layer embeddings: each layer gets a short vector of its own for each token, and gates it in."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.nn.linear import Linear
from meshwright.nn.matrix import Matrix
from meshwright.nn.mlp import ACTIVATIONS, Activation
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Hidden, ResidualStream
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution


@dataclass(frozen=True)
class LayerInputSpec:
    size: int
    activation: Activation


@module
class LayerInputs:
    """Makes the vectors, from a table and from the token's usual embedding."""

    embedding: Float[Array, "vocab features"]
    projection: Linear
    norm: Norm

    @classmethod
    def blueprint(cls, spec: LayerInputSpec, vocab: Axis, stream: ResidualStream) -> Self:
        size = stream.num_layers * spec.size
        table = weight(vocab, Axis("embed", size), std=stream.init_std, table=True)
        return cls(table, stream.reader(Axis("features", size), bias=False), stream.norm(Axis("dim", spec.size)))

    def __call__(
        self, tokens: Int[Array, "batch seq"], embedded: Hidden, execution: Execution
    ) -> Float[Array, "layers batch seq size"]:
        size = len(self.norm.weight)
        table = self.embedding
        if not isinstance(table, Matrix):
            table = execution.constrain(table, "vocab", "gathered")
        looked_up = execution.constrain(table[tokens].astype(embedded.dtype), "batch", "seq", "features")
        projected = self.projection(embedded, execution) * embedded.shape[-1] ** -0.5
        by_layer = (*tokens.shape, -1, size)
        both = self.norm(projected.reshape(by_layer)) + looked_up.reshape(by_layer) * size**0.5
        return jnp.moveaxis(both * 0.5**0.5, 2, 0)


@module
class LayerInputGate:
    """What one layer makes of its vector."""

    opening: Linear
    projection: Linear
    norm: Norm
    activation: Activation = static()

    @classmethod
    def blueprint(cls, spec: LayerInputSpec, stream: ResidualStream) -> Self:
        inner = Axis("features", spec.size)
        return cls(stream.reader(inner, False), stream.writer(inner, False), stream.norm(stream.embed), spec.activation)

    def __call__(self, x: Hidden, vectors: jax.Array, execution: Execution) -> Hidden:
        gate = ACTIVATIONS[self.activation](self.opening(x, execution))
        return self.norm(self.projection(gate * vectors, execution))
