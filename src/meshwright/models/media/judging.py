"""How good a classifier is: over all the examples, for each class, and at its worst."""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright.data.classes import label_text
from meshwright.errors import InputError
from meshwright.models.media.labelling import probabilities_of
from meshwright.nn.losses import classification_scores

if TYPE_CHECKING:
    from meshwright.models.media.encoder import Encoded, MediaEncoder, Values

NUM_MISTAKES = 16


def average_precision(scores: np.ndarray, present: np.ndarray) -> float:
    """The mean precision at the score of each example that has the class. Equal scores are passed together."""
    falling = np.sort(-scores)
    falling_present = np.sort(-scores[present])
    passed, right = (np.searchsorted(each, falling_present, "right") for each in (falling, falling_present))
    return float((right / passed).mean())


def scored(logits: np.ndarray, labels: np.ndarray) -> "Values":
    """What a judgement needs of each example."""
    values = {name: np.asarray(each) for name, each in classification_scores(logits, labels).items()}
    probabilities = probabilities_of(logits, labels.ndim == 2)
    if labels.ndim == 2:
        return values | {"guesses": logits > 0, "probabilities": probabilities}
    return values | {"guesses": logits.argmax(1), "probabilities": probabilities.max(1)}


class Judgement:
    """Of the examples that could be read. `labels` and `guesses` are class numbers, or rows of classes present."""

    def __init__(self, items: Sequence[Any], labels: np.ndarray, classes: Sequence[str], encoded: "Encoded") -> None:
        kept = [row for row in range(len(items)) if row not in encoded.errors]
        self.damaged = {items[row].name: reason for row, reason in encoded.errors.items()}
        if not kept:
            raise InputError(f"No example can be read, such as {items[0].name}.", "Check the files.")
        self.items = [items[row] for row in kept]
        self.labels = labels[kept]
        self.classes = classes
        self.multi_label = labels.ndim == 2
        self._scores = {name: each[kept] for name, each in encoded.values.items()}
        self.guesses = self._scores["guesses"]

    @classmethod
    def of(
        cls,
        encoder: "MediaEncoder",
        items: Sequence[Any],
        labels: np.ndarray,
        classes: Sequence[str],
        logits: Callable[["Values"], np.ndarray] = lambda values: values["logits"],
    ) -> "Judgement":
        encoded = encoder.encode(items, lambda some, rows: scored(logits(some.values), labels[rows.start : rows.stop]))
        return cls(items, labels, classes, encoded)

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(0) if self.multi_label else np.bincount(labels, minlength=len(self.classes))

    def by_class(self) -> dict[str, dict[str, float | None]]:
        """Of each class that an example has or is given. A ratio over no examples is None."""
        hits = self.labels & self.guesses if self.multi_label else self.labels[self.labels == self.guesses]
        right, actual, guessed = (self._counts(each).tolist() for each in (hits, self.labels, self.guesses))
        figures: dict[str, dict[str, float | None]] = {}
        for index, name in enumerate(self.classes):
            if actual[index] or guessed[index]:
                figures[name] = {
                    "precision": right[index] / guessed[index] if guessed[index] else None,
                    "recall": right[index] / actual[index] if actual[index] else None,
                    "f1": 2 * right[index] / (actual[index] + guessed[index]),
                    "examples": actual[index],
                }
                if self.multi_label:
                    column = self._scores["probabilities"][:, index], self.labels[:, index]
                    figures[name]["average_precision"] = average_precision(*column) if actual[index] else None
        return figures

    def confusion(self) -> dict[str, dict[str, int]]:
        counts: dict[str, dict[str, int]] = {}
        pairs = collections.Counter(zip(self.labels.tolist(), self.guesses.tolist(), strict=True))
        for (label, guess), count in sorted(pairs.items()):
            counts.setdefault(self.classes[label], {})[self.classes[guess]] = count
        return counts

    def worst_rows(self) -> list[int]:
        is_wrong = (self.labels != self.guesses).reshape(len(self.labels), -1).any(1)
        rows = np.argsort(-self._scores["loss"], kind="stable")
        return rows[is_wrong[rows]][:NUM_MISTAKES].tolist()

    def mistake(self, row: int) -> dict[str, Any]:
        return {
            "file": self.items[row].name,
            "label": label_text(self.labels[row], self.classes),
            "guess": label_text(self.guesses[row], self.classes),
            "probability": None if self.multi_label else float(self._scores["probabilities"][row]),
        }

    def fields(self) -> dict[str, Any]:
        """Those of an `Evaluation`."""
        fields: dict[str, Any] = {
            name: float(self._scores[name].mean(dtype=np.float64)) for name in ("loss", "top1", "top5")
        }
        classes = self.by_class()
        fields.update(examples=len(self.items), classes=classes, mistakes=list(map(self.mistake, self.worst_rows())))
        if not self.multi_label:
            return fields | {"confusion": self.confusion()}
        precisions = [each["average_precision"] for each in classes.values() if each["examples"]]
        return fields | {"mean_average_precision": float(np.mean(precisions)) if precisions else None}  # type: ignore[arg-type]
