"""T5's relative positions (Raffel et al. 2020): a learned bias on each score, by distance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

NUM_BUCKETS = 32
_EXACT = 16
_FARTHEST = 128

DistanceBias = Float[Array, "heads distances"]


def by_distance(table: Float[Array, "buckets heads"]) -> DistanceBias:
    """Looking back only. Each near distance has a bucket, and the others share ones that widen by a constant ratio."""
    share = np.log(np.arange(_EXACT, _FARTHEST) / _EXACT) / np.log(_FARTHEST / _EXACT)
    far = _EXACT + (share * (NUM_BUCKETS - _EXACT)).astype(int)
    return table[np.concatenate([np.arange(_EXACT), far])].T.astype(jnp.float32)


def at_distances(bias: DistanceBias, distances: Int[Array, "*pairs"]) -> Float[Array, "heads *pairs"]:
    return bias[:, distances.clip(0, bias.shape[1] - 1)]


def both_ways(table: Float[Array, "buckets heads"], length: int, farthest: int) -> Float[Array, "heads seq seq"]:
    """For an encoder. The second half of the buckets is for keys that come after their query."""
    offsets = np.arange(length)[None] - np.arange(length)[:, None]
    half = len(table) // 2
    distances = np.abs(offsets)
    exact = half // 2
    share = np.log(np.maximum(distances, exact) / exact) / np.log(farthest / exact)
    far = np.minimum(exact + (share * (half - exact) + 1e-9).astype(int), half - 1)
    return table[np.where(distances < exact, distances, far) + half * (offsets > 0)].transpose(2, 0, 1)
