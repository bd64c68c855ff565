"""From a model's outputs to labels: by its own head, or by how well each label's sentence matches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from meshwright.errors import InputError
from meshwright.io.terminal import warn

if TYPE_CHECKING:
    from meshwright.models.media.encoder import MediaEncoder, Values

MAX_LABELS = 2**15


@dataclass(frozen=True)
class Prediction:
    """`top` has the likeliest classes' probabilities, best first. An unreadable file has only its `error`.

    Where an example may have several classes, `labels` has all that are more likely than not.
    """

    file: str
    label: str | None
    probability: float | None
    top: dict[str, float]
    error: str | None
    labels: list[str] | None = None


def read_labels(given: str | Sequence[str] | None) -> list[str]:
    """Of one string, commas or line breaks separate them."""
    if given is None:
        return []
    parts = given.split("\n" if "\n" in given else ",") if isinstance(given, str) else given
    labels = list(dict.fromkeys(filter(None, (str(each).strip() for each in parts))))
    if not 0 < len(labels) <= MAX_LABELS:
        raise InputError(f"There are {len(labels):,} labels.", f"Give up to {MAX_LABELS:,}, as in: cat,dog,bird")
    return labels


def label_sentence(label: str, template: str = "{}") -> str:
    """Folders and data sets write an underscore for a space."""
    return template.replace("{}", label.replace("_", " "))


def probabilities_of(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    if multi_label:
        return np.exp(-np.logaddexp(0, -logits))
    return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


class Labeller:
    """It checks what it is given at once, and runs the model only in `prepare`."""

    def __init__(
        self, encoder: "MediaEncoder", labels: Sequence[str], template: str | None, multi_label: bool | None = None
    ) -> None:
        model = encoder.model
        self._encoder = encoder
        self.classes = list(labels or model.classes)
        self.multi_label = model.multi_label if model.has_head else bool(multi_label)
        self.sentences: list[str] = []
        self.notes: list[str] = []
        self.texts: np.ndarray | None = None
        name = model.weights.reference or model.name
        if (labels or template) and not model.reads_text:
            fix = "Leave the labels out." if model.has_head else "Fine-tune it on examples of them."
            raise InputError(
                f"{name} reads no text, so it cannot take new labels.", f"{fix} SigLIP and X-CLIP take any."
            )
        if not self.classes:
            choose = "Give it labels to choose from, or fine-tune it." if model.reads_text else "Fine-tune it."
            keep = "For the embeddings, write an .npz file or call embed."
            raise InputError(f"{name} gives embeddings, not labels.", f"{choose} {keep}")
        if model.has_head:
            return
        if len(self.classes) < 2 and not self.multi_label:
            raise InputError("One label leaves nothing to choose.", "Give two or more, as in: cat,dog")
        template = template or encoder.template
        if "{}" not in template:
            raise InputError(f"The template {template[:80]!r} has no place for a label.", "Write {} where it goes.")
        self.sentences = [label_sentence(label, template) for label in self.classes]
        self.notes = model.check_sentences(self.sentences)

    def prepare(self) -> None:
        if self.sentences and self.texts is None:
            for note in self.notes:
                warn(note)
            self.texts = self._encoder.encode_text(self.sentences)

    def logits(self, values: "Values") -> np.ndarray:
        return values["logits"] if self.texts is None else self._encoder.match(values, self.texts)

    def predictions(self, values: "Values", names: Sequence[str], top: int) -> list[Prediction]:
        found = []
        all_probabilities = probabilities_of(self.logits(values), self.multi_label)
        for row, (name, probabilities) in enumerate(zip(names, all_probabilities, strict=True)):
            if self.sentences and not values[self._encoder.searched][row].any():
                found.append(unlabelled(name, "it has no pictures to match with the labels"))
                continue
            order = np.argsort(-probabilities, kind="stable")
            best = {self.classes[index]: float(probabilities[index]) for index in order[:top]}
            likely = [self.classes[index] for index in order[probabilities[order] > 0.5]] if self.multi_label else None
            found.append(Prediction(name, *next(iter(best.items())), best, None, likely))
        return found


def unlabelled(name: str, reason: str) -> Prediction:
    return Prediction(name, None, None, {}, reason)
