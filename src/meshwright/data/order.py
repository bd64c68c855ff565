"""The order of training, as a function of the seed and the position alone.

Nothing here has state, so a run resumes at any step, on any number of hosts, without replaying the past.
Stored runs depend on this order: it must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

_MIX_PERIOD = 10_000


def shuffled(indices: np.ndarray, size: int, *salt: int | str) -> np.ndarray:
    """Where a permutation of `range(size)` sends `indices`, without building it (a Feistel network)."""
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.sha512("/".join(map(str, salt)).encode()).digest(), "<u8")
    values = np.array(indices, np.uint64)
    outside = np.ones(len(values), bool)
    # The network permutes a power of four; going round again until inside keeps it a permutation.
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


class Order:
    """Without weights, an epoch holds every row of every source once. With them, each source gets its
    share of any stretch of positions, and goes through epochs of its own."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes, self._seed = list(sizes), seed
        self._quotas = None
        if weights is not None:
            shares = np.array(weights) / max(weights)
            self._quotas = np.maximum(1, np.round(shares / shares.sum() * _MIX_PERIOD)).astype(np.int64)
            sources = np.repeat(np.arange(len(sizes)), self._quotas)
            turns = np.concatenate([np.arange(quota) for quota in self._quotas])
            spread = np.argsort((turns + 0.5) / self._quotas[sources], kind="stable")
            self._sources, self._turns = sources[spread], turns[spread]

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row at each position."""
        if self._quotas is None:
            starts = np.cumsum([0, *self._sizes])
            rows = self._by_epoch(positions, int(starts[-1]), "all")
            sources = np.searchsorted(starts, rows, side="right") - 1
            return sources, rows - starts[sources]
        periods, places = np.divmod(positions, len(self._sources))
        sources = self._sources[places]
        rows = periods * self._quotas[sources] + self._turns[places]
        for source in np.unique(sources).tolist():
            rows[sources == source] = self._by_epoch(rows[sources == source], self._sizes[source], source)
        return sources, rows

    def _by_epoch(self, positions: np.ndarray, size: int, salt: int | str) -> np.ndarray:
        epochs, rows = np.divmod(positions, size)
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = shuffled(rows[epochs == epoch], size, self._seed, salt, epoch)
        return rows
