"""Losses that several models share: a classifier's cross-entropy, and noise-contrastive estimation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from meshwright.nn.weights import Arrays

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
    """Between videos and their candidates: one sound (NCE), or several narrations (MIL-NCE).

    It is the mean over the clips that have a candidate; the others' videos are still negatives. It is written on the
    whole batch, and the compiler gathers the negatives from whichever devices hold them.
    """
    videos = unit(videos)
    candidates = unit(candidates) / temperature
    scores = jnp.einsum("vd,cnd->vcn", videos, candidates, precision="highest")
    scores = jnp.where(has_video[:, None, None] & has_candidate[None], scores, _ABSENT)
    own = jax.nn.logsumexp(jnp.where(has_candidate, (videos[:, None] * candidates).sum(2), _ABSENT), 1)
    row = jax.nn.logsumexp(scores, (1, 2))
    column = jax.nn.logsumexp(scores, (0, 2))
    terms = row + column - 2 * own if symmetric else jnp.logaddexp(row, column) - own
    valid = has_video & has_candidate.any(1)
    return jnp.where(valid, terms, 0).sum() / jnp.maximum(valid.sum(dtype=jnp.float32), 1)


def classification_scores(logits: Float[ArrayLike, "batch classes"], labels: Int[ArrayLike, " batch"]) -> Arrays:
    """Each example's cross-entropy, and whether it is right. Of equal logits the first wins, and NaN never does."""
    logits = jnp.asarray(logits)
    label = jnp.asarray(labels)[:, None]
    own = jnp.take_along_axis(logits, label, 1)
    is_earlier = jnp.arange(logits.shape[1])[None] < label
    rank = jnp.where(is_earlier, ~(logits < own), ~(logits <= own)).sum(1)
    return {
        "loss": jax.nn.logsumexp(logits, 1) - own[:, 0],
        "top1": (rank < 1).astype(jnp.float32),
        "top5": (rank < 5).astype(jnp.float32),
    }
