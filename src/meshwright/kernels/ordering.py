"""Makes XLA's CPU scheduler finish a layer's weight gradients before it starts on the layer below.

Left alone it follows the gradient of the activations through every layer first, and keeps each layer's
intermediate values until the end. It drops optimisation barriers before it schedules, so the order has
to be a true dependency.
"""

from typing import TypeVar

import jax

from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, fill, named

T = TypeVar("T")


def finish_gradients_first(x: jax.Array, layer: T) -> tuple[jax.Array, T]:
    """The identity, but the gradient of `x` waits for those of the layer's trained weights."""
    weights = named(layer)
    adapters = {name: each for name, each in weights.items() if is_adapter(name)}
    x, trained = _tied(x, adapters or weights)
    return x, fill(layer, weights | trained)


@jax.custom_vjp
def _tied(x: jax.Array, weights: Arrays) -> tuple[jax.Array, Arrays]:
    return x, weights


def _backward(_: None, gradients: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
    d_x, d_weights = gradients
    # The compiler keeps a float's product with zero, as the float might be NaN.
    nothing = 0 * sum(each[(0,) * each.ndim].astype(d_x.dtype) for each in d_weights.values())
    return d_x + nothing, d_weights


_tied.defvjp(lambda x, weights: ((x, weights), None), _backward)
