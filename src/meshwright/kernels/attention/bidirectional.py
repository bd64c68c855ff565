"""Attention in which every query sees every key that is present: for encoders, and across two sequences."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from meshwright.kernels.attention.plain import HIDDEN_SCORE

KEPT_SCORES = 128**2  # A head with more computes them again for the backward pass.


@jax.named_scope("attend")
def attend_all(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch keys width"],
    value: Float[Array, "batch keys width"],
    num_heads: int,
    present: Bool[Array, "batch keys"] | None = None,
    bias: Float[Array, "heads queries keys"] | None = None,
    *,
    scale: float | None = None,
    kept_scores: float = KEPT_SCORES,
) -> Float[Array, "batch queries width"]:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> jax.Array:
        query, key, value = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (query, key, value))
        query *= query.shape[-1] ** -0.5 if scale is None else scale
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
        if present is not None:
            scores = jnp.where(present[:, None, None], scores, HIDDEN_SCORE)
        probabilities = jax.nn.softmax(scores) if bias is None else _biased_softmax(scores, bias.astype(jnp.float32))
        return jnp.einsum("bhqk,bhkd->bhqd", probabilities.astype(value.dtype), value).swapaxes(1, 2)

    run = jax.checkpoint(attend) if query.shape[1] * key.shape[1] > kept_scores else attend
    return run(query, key, value, bias).reshape(query.shape)


@jax.custom_vjp
def _biased_softmax(
    scores: Float[Array, "batch heads queries keys"], bias: Float[Array, "heads queries keys"]
) -> Float[Array, "batch heads queries keys"]:
    return jax.nn.softmax(scores + bias[None])


def _softmax_backward(probabilities: jax.Array, d_output: jax.Array) -> tuple[jax.Array, jax.Array]:
    d_scores = probabilities * (d_output - (probabilities * d_output).sum(-1, keepdims=True))
    d_bias = jnp.tensordot(jnp.ones(len(d_scores)), d_scores, 1)  # A CPU takes 30 times as long over `sum(0)`.
    return d_scores, d_bias


_biased_softmax.defvjp(lambda *inputs: (_biased_softmax(*inputs),) * 2, _softmax_backward)
