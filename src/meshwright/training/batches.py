"""Where a run's examples come from. A batch depends on its positions alone, so any host can make any part of it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from meshwright.data.order import shuffled
from meshwright.parallel.feed import HostBatch
from meshwright.store.run_folder import TRAINING_SET

Source = TypeVar("Source")
NOTHING_HELD_OUT = "There is too little data to hold any out for validation."
_MOST_HELD_OUT = 10_000


class Batches(Protocol):
    validation_sets: Mapping[str, range]  # The positions of each, by the name of its loss.

    def origin(self) -> dict[str, str]:
        """Fingerprints by which a run knows its data, taken after the split."""

    def training(self, positions: np.ndarray) -> HostBatch: ...

    def validation(self, positions: np.ndarray) -> HostBatch: ...

    def describe(self, positions: range) -> str:
        """Where the training examples at these positions come from, for an error."""

    def preview(self, positions: np.ndarray) -> dict[str, Any]:
        """The training examples at these positions, for `--show-batch`."""


class ShuffledBatches(Batches):
    """One list of examples, in a new order each epoch."""

    def __init__(self, num_training: int, num_held_out: int, fingerprint: str, seed: int) -> None:
        self.validation_sets = {"validation_loss": range(num_held_out)} if num_held_out else {}
        self._num_training = num_training
        self._fingerprint = fingerprint
        self._seed = seed

    def origin(self) -> dict[str, str]:
        return {"data": self._fingerprint, TRAINING_SET: str(self._num_training)}

    def indices(self, positions: np.ndarray) -> np.ndarray:
        return shuffled(positions, self._num_training, self._seed, "all")

    @abc.abstractmethod
    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        """The file and the label of the training example at each position."""

    def describe(self, positions: range) -> str:
        more = f" and {len(positions) - 4:,} more" if len(positions) > 4 else ""
        return "; ".join(file for file, _ in self.listing(np.array(positions[:4]))) + more

    def preview(self, positions: np.ndarray) -> dict[str, Any]:
        return {"pictures": [{"file": file, "label": label} for file, label in self.listing(positions)]}


def published_validation(
    sources: Sequence[Source],
    validation_sources: Sequence[Source],
    has_split: Callable[[Source, str], object],
    preferred: Sequence[tuple[str, ...]] = (("validation", "test"),),
) -> tuple[Sequence[Source], tuple[str, ...]]:
    """The sources to validate on, and the splits to take from them. Without any, some examples must be held out.

    They are those that the user names, or else those that have one of the first `preferred` splits that any has.
    """
    if validation_sources:
        return validation_sources, ("validation", "test", "unsplit")
    for splits in preferred:
        if having := [source for source in sources if any(has_split(source, split) for split in splits)]:
            return having, splits
    return [], ()


def hold_out(count: int, fraction: float, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on, and those to validate on, whatever the seed."""
    order = shuffled(np.arange(count), count, "held out")
    num_held_out = min(_MOST_HELD_OUT, int(count * fraction))
    if fraction and not num_held_out:
        notes.append(NOTHING_HELD_OUT)
    return np.sort(order[num_held_out:]), np.sort(order[:num_held_out])
