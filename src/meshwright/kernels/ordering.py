"""Makes XLA's CPU scheduler finish a layer's weight gradients before it starts on the layer below.

Left alone it follows the gradient of the activations through every layer first, and keeps each layer's
intermediate values until the end. It drops optimisation barriers before it schedules, so the order has
to be a true dependency.
"""

from typing import TypeVar

import jax

T = TypeVar("T")


def finish_gradients_first(x: jax.Array, weights: T, platform: str) -> tuple[jax.Array, T]:
    """The identity, but on a CPU the gradient of `x` waits for those of the `weights`."""
    return _tied(x, weights) if platform == "cpu" else (x, weights)


@jax.custom_vjp
def _tied(x: jax.Array, weights: T) -> tuple[jax.Array, T]:
    return x, weights


def _backward(_: None, gradients: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
    d_x, d_weights = gradients
    corners = [leaf[(0,) * leaf.ndim].astype(d_x.dtype) for leaf in jax.tree.leaves(d_weights)]
    # The compiler keeps a float's product with zero, as the float might be NaN.
    return d_x + 0 * sum(corners), d_weights


_tied.defvjp(lambda x, weights: ((x, weights), None), _backward)
