"""Noise-contrastive losses between videos and their candidates: one sound (NCE), or several narrations (MIL-NCE).

They are written on the whole batch. The compiler gathers the negatives from whichever devices hold them.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_ABSENT = -1e30


def unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-12))


@jax.named_scope("nce")
def nce(
    videos: Float[Array, "batch width"],
    candidates: Float[Array, "batch each width"],
    has_video: Bool[Array, " batch"],
    has_candidate: Bool[Array, "batch each"],
    temperature: float,
    symmetric: bool,
) -> Float[Array, ""]:
    """The mean over the clips that have a candidate. The others' videos are still negatives."""
    videos, candidates = unit(videos), unit(candidates) / temperature
    scores = jnp.einsum("vd,cnd->vcn", videos, candidates, precision="highest")
    scores = jnp.where(has_video[:, None, None] & has_candidate[None], scores, _ABSENT)
    own = jax.nn.logsumexp(jnp.where(has_candidate, (videos[:, None] * candidates).sum(2), _ABSENT), 1)
    row, column = jax.nn.logsumexp(scores, (1, 2)), jax.nn.logsumexp(scores, (0, 2))
    terms = row + column - 2 * own if symmetric else jnp.logaddexp(row, column) - own
    valid = has_video & has_candidate.any(1)
    return jnp.where(valid, terms, 0).sum() / jnp.maximum(valid.sum(dtype=jnp.float32), 1)
