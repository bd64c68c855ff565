"""Measures a model in whichever way it and the data allow."""

from typing import Any

import numpy as np

from meshwright.data.classes import classes_of, encoded_labels, is_multi_label, labels_in
from meshwright.data.images.checking import skipped
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.terminal import counted, say, warn
from meshwright.models.batched import InferenceRequest
from meshwright.models.media.encoder import Encoded, Examples, MediaEncoder
from meshwright.models.media.judging import Judgement, scored
from meshwright.models.media.labelling import Labeller
from meshwright.models.media.retrieval import SCORES_AT_ONCE, Retrieval
from meshwright.parallel import hosts

_NEIGHBOURS = 20  # This and the next are DINO's.
_TEMPERATURE = 0.07


def evaluate(
    request: InferenceRequest, encoder: MediaEncoder, template: str | None, multi_label: bool | None
) -> dict[str, Any]:
    """The fields of an `Evaluation`. `multi_label` is the setting."""
    model = encoder.model
    if not request.paths:
        raise InputError(f"There are no {model.medium}s to look at.", "Name files or folders after the model.")
    wants_labels = template or "data.columns.label" in request.settings
    with hosts.together():
        pairs = encoder.find_pairs(request.paths) if model.reads_text and not wants_labels else None
        examples = pairs or encoder.find_labelled(request.paths)
        judge = None if pairs else _Judge(encoder, examples, template, multi_label)
    hosts.agree({"the data's fingerprint": examples.fingerprint[:12]})
    request.announce(f"{counted(len(examples.items), model.medium)} from {examples.name}", examples.notes)

    fields: dict[str, Any]
    if judge:
        judgement = judge.run()
        damaged = judgement.damaged
        fields = judgement.fields()
    else:
        retrieval = Retrieval(encoder, examples)
        damaged = retrieval.damaged
        fields = {"retrieval": retrieval.scores(), "examples": len(retrieval.gallery)}
        for note in retrieval.notes():
            warn(note)
    for note in skipped(damaged, model.medium, examples.name):
        warn(note)
    return fields | {"unreadable": len(examples.unreadable) + len(damaged)}


class _Judge:
    """By the model's head; or else by the labels' names, if it reads text; or else by each example's neighbours."""

    def __init__(self, encoder: MediaEncoder, examples: Examples, template: str | None, stated: bool | None) -> None:
        model = encoder.model
        self._encoder = encoder
        listed = [(item.name, str(text)) for item, text in zip(examples.items, examples.texts, strict=True)]
        multi_label = model.multi_label
        self._classes = model.classes
        if not self._classes:
            account = Account()
            multi_label = is_multi_label(listed, stated, (), account)
            self._classes, clashes = classes_of(labels_in(listed, multi_label), examples.name)
            examples.notes.extend(account.notes(examples.name) + clashes)
        nameless = model.has_head and not model.description.class_names
        rows, self._labels = encoded_labels(listed, self._classes, multi_label, examples.name, nameless)
        self._items = [examples.items[row] for row in rows]

        self._labeller = None
        if model.has_head or model.reads_text or template:
            self._labeller = Labeller(encoder, () if model.has_head else self._classes, template, multi_label)
        if not model.classes and model.reads_text and all(map(str.isdigit, self._classes)):
            raise InputError(
                f"The labels of {examples.name} are numbers, and without training the model goes by their names.",
                "Give the classes names, or fine-tune it.",
            )

    def run(self) -> Judgement:
        encoder = self._encoder
        if self._labeller:
            self._labeller.prepare()
            if self._labeller.sentences:
                say("Method", f"zero-shot, by sentences such as {self._labeller.sentences[0]!r}")
            return Judgement.of(encoder, self._items, self._labels, self._classes, self._labeller.logits)
        say("Method", f"it has no classes, so each example's {_NEIGHBOURS} nearest neighbours vote on its label")
        values, errors = encoder.encode(self._items)
        logits = _votes(values[encoder.searched], self._labels, len(self._classes))
        return Judgement(self._items, self._labels, self._classes, Encoded(scored(logits, self._labels), errors))


def _votes(vectors: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """As logits. No example votes on itself, and the nearer one is, the more it counts."""
    count = min(_NEIGHBOURS, len(vectors) - 1)
    size = max(1, SCORES_AT_ONCE // len(vectors))
    shares = np.zeros((len(vectors), num_classes))
    for start in range(0, len(vectors), size):
        scores = vectors[start : start + size] @ vectors.T
        np.fill_diagonal(scores[:, start:], -np.inf)
        for row, own in enumerate(scores, start):
            nearest = np.argpartition(-own, count - 1)[:count]
            weights = np.exp(own[nearest] / _TEMPERATURE)
            theirs = labels[nearest]
            votes = weights @ theirs if labels.ndim == 2 else np.bincount(theirs, weights, num_classes)
            shares[row] = votes / weights.sum()
    shares = np.clip(shares, 1e-6, 1 - 1e-6)
    return np.log(shares / (1 - shares) if labels.ndim == 2 else shares).astype(np.float32)
