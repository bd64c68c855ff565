"""The order of training, as a function of the seed and the position alone.

Nothing here has state, so a run resumes at any step, on any number of hosts, without replaying the past.
Stored runs depend on this order: it must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

_MIX_PERIOD = 10_000


def _scrambled(values: np.ndarray) -> np.ndarray:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return values ^ values >> np.uint64(32)


def shuffled(positions: np.ndarray, size: int, *salt: int | str) -> np.ndarray:
    """The row at each position of endless epochs, each a fresh permutation of `range(size)`.

    No permutation is built: a Feistel network computes just these places of it.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    epochs, values = np.divmod(np.array(positions, np.uint64), np.uint64(size))
    keys = np.frombuffer(hashlib.sha512("/".join(map(str, salt)).encode()).digest(), "<u8")
    round_keys = _scrambled(keys[:, None] + epochs[None])
    outside = np.ones(len(values), bool)
    # The network permutes a power of four; going round again until inside keeps it a permutation.
    while outside.any():
        left = values[outside] >> half
        right = values[outside] & mask
        for key in round_keys[:, outside]:
            left, right = right, left ^ _scrambled(right + key) & mask
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


class Order:
    """Without weights, an epoch holds every row of every source once. With them, each source gets its
    share of any stretch of positions, and goes through epochs of its own."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes = list(sizes)
        self._seed = seed
        self._quotas = None
        if weights is not None:
            shares = np.array(weights) / max(weights)
            self._quotas = np.maximum(1, np.round(shares / shares.sum() * _MIX_PERIOD)).astype(np.int64)
            sources = np.repeat(np.arange(len(sizes)), self._quotas)
            turns = np.concatenate([np.arange(quota) for quota in self._quotas])
            spread = np.argsort((turns + 0.5) / self._quotas[sources], kind="stable")
            self._sources = sources[spread]
            self._turns = turns[spread]

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row at each position."""
        if self._quotas is None:
            starts = np.cumsum([0, *self._sizes])
            rows = shuffled(positions, int(starts[-1]), self._seed, "all")
            sources = np.searchsorted(starts, rows, side="right") - 1
            return sources, rows - starts[sources]
        periods, places = np.divmod(positions, len(self._sources))
        sources = self._sources[places]
        rows = periods * self._quotas[sources] + self._turns[places]
        for source in np.unique(sources).tolist():
            rows[sources == source] = shuffled(rows[sources == source], self._sizes[source], self._seed, source)
        return sources, rows
