"""All of a run's text: its sources tokenised, a part held out, and the rest in order."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from meshwright.config.language import DataConfig
from meshwright.data.order import Order, shuffled
from meshwright.data.text.cache import PackedSource, tokenise
from meshwright.data.text.sources import TextSource
from meshwright.text.tokenizer import Tokenizer

_MAX_HELD_OUT = 256


class Corpus:
    def __init__(
        self,
        config: DataConfig,
        training: Sequence[TextSource],
        validation: Sequence[TextSource],
        tokenizer: Tokenizer,
        seq_len: int,
        seed: int,
    ) -> None:
        self.seq_len = seq_len
        self._training = [tokenise(source, tokenizer, seq_len, config) for source in training]
        given = [tokenise(source, tokenizer, seq_len, config) for source in validation]
        self.parts = [*self._training, *given]
        self._held = _hold_out(self._training, 0.0 if given else config.validation_fraction)
        sizes = [len(part.sequences) - len(held) for part, held in zip(self._training, self._held, strict=True)]
        self._order = Order(sizes, config.weights, seed)
        self.num_sequences = sum(sizes)
        self._validation = [part.sequences for part in given] or [
            part.sequences[held] for part, held in zip(self._training, self._held, strict=True)
        ]
        self.num_validation_sequences = sum(map(len, self._validation))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(part.digest for part in self.parts).encode()).hexdigest()

    @property
    def has_chats(self) -> bool:
        return self.total("chats") > 0

    def total(self, count: str) -> int:
        return sum(part.counts[count] for part in self._training)

    def locate(self, positions: np.ndarray) -> list[tuple[PackedSource, int]]:
        """The source and its sequence that training reads at each position."""
        result = []
        for source, sequence in zip(*self._order(positions), strict=True):
            held = self._held[source]
            skipped = np.searchsorted(held - np.arange(len(held)), sequence, side="right")
            result.append((self._training[source], int(sequence + skipped)))
        return result

    def training_sequences(self, positions: np.ndarray) -> np.ndarray:
        return self._stacked([part.sequences[sequence] for part, sequence in self.locate(positions)])

    def limit_validation(self, most: int) -> None:
        """Validates on no more than this many, spread evenly. The others stay out of training."""
        count = self.num_validation_sequences
        if count > most:
            self._validation = [self.validation_sequences(np.arange(most) * count // most)]
            self.num_validation_sequences = most

    def validation_sequences(self, positions: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *map(len, self._validation)])
        sources = np.searchsorted(starts, positions, side="right") - 1
        return self._stacked(
            [self._validation[each][at - starts[each]] for each, at in zip(sources, positions, strict=True)]
        )

    def _stacked(self, sequences: list[np.ndarray]) -> np.ndarray:
        return np.array(sequences, np.uint32).reshape(-1, self.seq_len + 1)


def _hold_out(parts: Sequence[PackedSource], fraction: float) -> list[np.ndarray]:
    """Each source's held-out sequences, ascending. They ignore the run's seed, so that runs can be compared."""
    starts = np.cumsum([0, *(len(part.sequences) for part in parts)])
    total = int(starts[-1])
    wanted = min(math.ceil(round(fraction * total, 6)), _MAX_HELD_OUT)
    chosen = np.sort(shuffled(np.arange(wanted), total, "validation"))
    # Every source keeps at least one sequence to train on.
    return [
        (chosen[(chosen >= start) & (chosen < start + len(part.sequences))] - start)[: len(part.sequences) - 1]
        for part, start in zip(parts, starts, strict=False)
    ]
