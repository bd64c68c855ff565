"""T5's relative positions (Raffel et al. 2020), looking back only: a learned bias on each score, by distance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

NUM_BUCKETS = 32
_EXACT, _FARTHEST = 16, 128

DistanceBias = Float[Array, "heads distances"]


def by_distance(table: Float[Array, "buckets heads"]) -> DistanceBias:
    """Each near distance has a bucket of its own, and the others share buckets that widen by a constant ratio."""
    share = np.log(np.arange(_EXACT, _FARTHEST) / _EXACT) / np.log(_FARTHEST / _EXACT)
    far = _EXACT + (share * (NUM_BUCKETS - _EXACT)).astype(int)
    return table[np.concatenate([np.arange(_EXACT), far])].T.astype(jnp.float32)


def at_distances(bias: DistanceBias, distances: Int[Array, "*pairs"]) -> Float[Array, "heads *pairs"]:
    return bias[:, distances.clip(0, bias.shape[1] - 1)]
