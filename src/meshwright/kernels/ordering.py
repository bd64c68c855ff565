"""Steers XLA's CPU compiler, which drops optimisation barriers before it fuses and schedules."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def computed_once(function: Callable[[jax.Array], T], x: jax.Array, platform: str) -> T:
    """`function(x)`. Left alone, a CPU would repeat elementwise work in each of its users; a loop's result it keeps."""
    if platform != "cpu":
        return function(x)
    return jax.tree.map(lambda twice: twice[0], jax.lax.map(function, jnp.stack([x, x])))


def finish_gradients_first(x: jax.Array, weights: T, platform: str) -> tuple[jax.Array, T]:
    """The identity, but on a CPU the gradient of `x` waits for those of the `weights`.

    Left alone, the scheduler follows the gradient of the activations through every layer first, and keeps each layer's
    intermediate values until the end.
    """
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
