"""Batches of packed sequences, and the same as text with the trained tokens marked."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED, unpack
from meshwright.parallel.feed import HostBatch
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.batches import Batches


class PackedSequences(Protocol):
    num_validation_sequences: int

    @property
    def has_chats(self) -> bool: ...

    def locate(self, positions: np.ndarray) -> Sequence[tuple[Any, int]]:
        """For each position a source, which has a `name`, and the sequence's index in it."""

    def training_sequences(self, positions: np.ndarray) -> np.ndarray: ...

    def validation_sequences(self, positions: np.ndarray) -> np.ndarray: ...


@dataclass
class TokenBatches(Batches):
    corpus: PackedSequences
    tokenizer: Tokenizer
    fingerprints: dict[str, str]
    validation_sets: Mapping[str, range]

    def origin(self) -> dict[str, str]:
        return self.fingerprints

    def training(self, positions: np.ndarray) -> HostBatch:
        return unpack(self.corpus.training_sequences(positions))

    def validation(self, positions: np.ndarray) -> HostBatch:
        return unpack(self.corpus.validation_sequences(positions))

    def describe(self, positions: range) -> str:
        located = sorted((source.name, index) for source, index in self.corpus.locate(np.array(positions[:16])))
        listed = " and ".join(
            f"packed sequences {', '.join(str(index) for _, index in group)} of {name}"
            for name, group in itertools.groupby(located, key=lambda each: each[0])
        )
        return listed + (f" and {len(positions) - 16} more" if len(positions) > 16 else "")

    def preview(self, positions: np.ndarray) -> dict[str, Any]:
        """A packed sequence holds examples, and an example is a list of spans that are trained or not."""
        shown = []
        sequences = self.corpus.training_sequences(positions)
        for (source, index), sequence in zip(self.corpus.locate(positions), sequences, strict=True):
            tokens = np.trim_zeros(sequence, "b")
            examples = [self._spans(each) for each in np.split(tokens, np.flatnonzero(tokens & STARTS)[1:])]
            padding = len(sequence) - len(tokens)
            shown.append({"source": source.name, "row": index, "examples": examples, "padding": padding})
        return {"rows": shown}

    def _spans(self, example: np.ndarray) -> list[dict[str, Any]]:
        ids = (example & ID_BITS).tolist()
        trained = (example & TRAINED) != 0
        return [
            {
                "text": self.tokenizer.decode(ids[start:stop], after=ids[:start]),
                "tokens": ids[start:stop],
                "trained": bool(trained[start]),
            }
            for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(trained)) + 1), len(ids)])
        ]
