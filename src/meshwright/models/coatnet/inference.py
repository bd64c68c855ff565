"""Evaluates a trained classifier, and labels images with it."""

from typing import Any

import numpy as np

from meshwright.config.classify import ImageData, Preprocessing
from meshwright.data.images.checking import check
from meshwright.data.images.labels import Labelled, check_labelled, numbered
from meshwright.data.images.opening import has_labelled, notes_of, open_sources, take_split
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.models.batched import InferenceRequest, Prediction, prediction, require_finite
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.coatnet.scoring import score
from meshwright.parallel import hosts

_SETTINGS = tuple(
    f"data.{key}"
    for key in (*Preprocessing.model_fields, "columns.image", "columns.label", "splits", "labels", "quoted", "reading")
)


class ImageClassifier:
    def __init__(self, request: InferenceRequest) -> None:
        if not request.paths:
            raise InputError("There are no images to look at.", "Name files or folders after the model.")
        model, config = request.open(CoAtNetModel, _SETTINGS)
        self._request = request
        self._model = model.for_run(config)
        self._data: ImageData = config.data

    def _score(self, examples: Labelled, name: str, notes: list[str], num_guesses: int) -> dict[str, np.ndarray]:
        self._request.announce(f"{counted(len(examples.images), 'image')} from {name}", notes)
        execution = self._request.execution
        model = self._model.on_devices(execution.mesh)
        scores = score(model, self._model.description.preprocessing, examples, execution, num_guesses)
        require_finite(scores["probabilities"])
        return scores

    def evaluate(self) -> dict[str, Any]:
        """The fields of an `Evaluation`."""
        described = self._model.description
        with hosts.together():
            sources = open_sources(self._data.path, self._data)
            has_test = any(has_labelled(each, "test") for each in sources)
            preferred = ("test", "validation") if has_test else ("validation", "test")
            name, listing = take_split(sources, *preferred, "all")
            checked, notes = check_labelled(listing, name)
            notes += notes_of(sources)
            examples = numbered(checked.images, described.classes, name, nameless=described.class_names is None)
        hosts.agree({"the data's fingerprint": examples.fingerprint(checked)[:12]})
        scores = self._score(examples, name, notes, 1)
        means = {key: float(scores[key].mean(dtype=np.float64)) for key in ("loss", "top1", "top5")}
        return {**means, "examples": len(examples.images), "unreadable": len(checked.unreadable)}

    def predict(self, top: int) -> list[Prediction]:
        """For each image, in order."""
        sources = open_sources(self._data.path, self._data, needs_labels=False)
        name, listing = take_split(sources, "all")
        name = name if len(sources) <= 3 else counted(len(sources), "path")
        checked = check(listing.images, name)
        examples = Labelled(checked.images, np.zeros(len(checked.images), np.int32))
        scores = self._score(examples, name, checked.notes(name) + notes_of(sources), top)

        classes = self._model.description.classes
        ranked = zip(scores["guesses"].tolist(), scores["probabilities"].tolist(), strict=True)
        predictions = []
        for image in listing.images:
            error = checked.unreadable.get(image.name)
            guesses, probabilities = ([], []) if error else next(ranked)
            best = list(zip([classes[guess] for guess in guesses], probabilities, strict=True))
            predictions.append(prediction(image.name, best, error))
        return predictions
