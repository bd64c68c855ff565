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
    scale: float | None = None,
) -> Float[Array, "batch queries width"]:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> jax.Array:
        query, key, value = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (query, key, value))
        query *= query.shape[-1] ** -0.5 if scale is None else scale
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
        if bias is not None:
            scores += bias.astype(jnp.float32)[None]
        if present is not None:
            scores = jnp.where(present[:, None, None], scores, HIDDEN_SCORE)
        return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores).astype(value.dtype), value).swapaxes(1, 2)

    run = jax.checkpoint(attend) if query.shape[1] * key.shape[1] > KEPT_SCORES else attend
    return run(query, key, value, bias).reshape(query.shape)
