"""Losses that several models share: a classifier's cross-entropies, and the contrastive ones."""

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


def pair_losses(
    logits: Float[Array, "batch batch"],
    matching: Bool[Array, "batch batch"],
    present: Bool[Array, " batch"],
    sigmoid: bool,
) -> Float[Array, " batch"]:
    """Between images, in the rows, and their texts: CLIP's softmax in both directions, or SigLIP's sigmoid.

    Every pair that is `matching` is a positive, so that two images with one caption are not pushed apart.
    """
    both = present[:, None] & present[None]
    if sigmoid:
        return jnp.where(both, jax.nn.softplus(jnp.where(matching, -logits, logits)), 0).sum(1)

    def one_way(scores: jax.Array, positive: jax.Array) -> jax.Array:
        surprise = -jax.nn.log_softmax(jnp.where(both, scores, _ABSENT))
        return jnp.where(positive, surprise, 0).sum(1) / jnp.maximum(positive.sum(1, dtype=jnp.float32), 1)

    return (one_way(logits, matching & both) + one_way(logits.T, matching.T & both)) / 2


def classifier_losses(
    logits: Float[Array, "batch classes"],
    targets: Float[Array, "batch classes"],
    binary: bool,
    smoothing: float,
    class_weights: Float[ArrayLike, " classes"] | None,
) -> Float[Array, " batch"]:
    """The cross-entropy over all classes, or the mean of each one's `binary` one. A weight is on a class's presence."""
    targets = (1 - smoothing) * targets + smoothing / logits.shape[1]
    weighted = targets if class_weights is None else targets * jnp.asarray(class_weights)[None]
    if binary:
        return (weighted * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)).mean(1)
    return -(weighted * jax.nn.log_softmax(logits)).sum(1)


def _multi_label_scores(logits: jax.Array, present: jax.Array) -> Arrays:
    """A guess is right if it is any of the example's labels. An example without labels wants no guess."""
    best = jnp.where(present, logits, -jnp.inf).max(1, keepdims=True)
    rank = (~present & ~(logits < best)).sum(1)
    is_rightly_empty = ~present.any(1) & (logits < 0).all(1)
    return {
        "loss": classifier_losses(logits, present.astype(jnp.float32), True, 0.0, None),
        "top1": ((present.any(1) & (rank < 1)) | is_rightly_empty).astype(jnp.float32),
        "top5": ((present.any(1) & (rank < 5)) | is_rightly_empty).astype(jnp.float32),
    }


def classification_scores(
    logits: Float[ArrayLike, "batch classes"], labels: Int[ArrayLike, " batch"] | Bool[ArrayLike, "batch classes"]
) -> Arrays:
    """Each example's cross-entropy, and whether it is right. Of equal logits the first wins, and NaN never does."""
    logits = jnp.asarray(logits)
    if jnp.ndim(labels) == 2:
        return _multi_label_scores(logits, jnp.asarray(labels))
    label = jnp.asarray(labels)[:, None]
    own = jnp.take_along_axis(logits, label, 1)
    is_earlier = jnp.arange(logits.shape[1])[None] < label
    rank = jnp.where(is_earlier, ~(logits < own), ~(logits <= own)).sum(1)
    return {
        "loss": jax.nn.logsumexp(logits, 1) - own[:, 0],
        "top1": (rank < 1).astype(jnp.float32),
        "top5": (rank < 5).astype(jnp.float32),
    }
