"""Muon (Jordan et al. 2024): a matrix moves along its momentum, once that has been made nearly orthogonal."""

import math

import jax
import jax.numpy as jnp

from meshwright.nn.weights import Arrays, Weight

_MOMENTUM = 0.95
_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # Newton-Schulz, tuned to bring singular values near 1 in five rounds.
_ROUNDS = 5


def suits(name: str, spec: Weight) -> bool:
    """The matrices inside a network. Embeddings, heads, vectors and convolutions of each channel apart are Adam's."""
    if not spec.is_projection or name.startswith("head") or spec.axes[-2].name == "taps":
        return False
    return min(spec.shape[-2:]) > 1


def direction(spec: Weight, gradient: jax.Array, moments: Arrays) -> tuple[jax.Array, Arrays]:
    """It is as large as Adam's usually is (Liu et al. 2025), so that one learning rate serves both."""
    mu = _MOMENTUM * moments["mu"] + (1 - _MOMENTUM) * gradient
    ahead = _MOMENTUM * mu + (1 - _MOMENTUM) * gradient
    matrices = ahead.reshape(*spec.shape[: spec.num_leading], -1, spec.shape[-1])
    size = 0.2 * math.sqrt(max(matrices.shape[-2:]))
    return spec.copies.pace * size * _orthogonalised(matrices).reshape(spec.shape), {"mu": mu}


def _orthogonalised(x: jax.Array) -> jax.Array:
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalised(x.mT).mT
    a, b, c = _POLYNOMIAL

    def one_round(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    norm = jnp.sqrt(jnp.square(x).sum((-2, -1), keepdims=True))
    return jax.lax.fori_loop(0, _ROUNDS, one_round, x / (norm + 1e-12))
