"""Evaluates a trained classifier, and labels pictures with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.config import ClassifyConfig, finetune_config
from meshwright.config.classify import Preprocessing
from meshwright.data.images.checking import check
from meshwright.data.images.labels import Labelled, check_labelled, numbered
from meshwright.data.images.opening import has_labelled, notes_of, open_sources, take_split
from meshwright.errors import InputError
from meshwright.io.terminal import counted, say, warn
from meshwright.models.batched import check_settings, execution_for
from meshwright.models.coatnet.family import open_classifier
from meshwright.models.coatnet.scoring import Scores, score
from meshwright.nn.weights import fill, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware

_SETTINGS = tuple(
    f"data.{key}"
    for key in (*Preprocessing.model_fields, "columns.image", "columns.label", "splits", "labels", "quoted", "reading")
)


def prediction(name: str, best: list[tuple[str, float]], error: str | None) -> dict[str, Any]:
    label, probability = (None, None) if error else best[0]
    return {
        "file": name,
        "label": label,
        "probability": probability,
        "top": {} if error else dict(best),
        "error": error,
    }


class Trained:
    """With the pictures that it is to look at."""

    def __init__(
        self,
        model: str | Path,
        paths: Sequence[str],
        settings: Mapping[str, Any],
        dtype: str | None,
        mesh: str | None,
        hardware: Hardware,
    ) -> None:
        if not paths:
            raise InputError("There are no pictures to look at.", "Name files or folders after the model.")
        check_settings(settings, _SETTINGS)
        config = finetune_config(model, paths, {}, {**settings, "compute.dtype": dtype}, "classify")
        assert isinstance(config, ClassifyConfig)
        self._execution, self._devices = execution_for(hardware, config.compute.dtype, mesh)
        with hosts.together():
            self._source = open_classifier(model)
            self._description = self._source.description.changed(config.data.model_dump())
        self._data = config.data

    def _score(self, examples: Labelled, name: str, notes: list[str], num_guesses: int) -> Scores:
        say("Data", f"{counted(len(examples.pictures), 'picture')} from {name}")
        for note in notes:
            warn(note)
        say("Devices", self._devices)
        blueprint = self._description.blueprint()
        model = fill(blueprint, self._source.load(named(blueprint), self._execution.mesh))
        scores = score(model, self._description.preprocessing, examples, self._execution, num_guesses)
        if not np.isfinite(scores.probabilities).all():
            raise InputError("The model's output is not finite.", "Its weights are damaged; fetch them again.")
        return scores

    def evaluate(self) -> dict[str, Any]:
        """The fields of an `Evaluation`."""
        described = self._description
        with hosts.together():
            sources = open_sources(self._data.path, self._data)
            has_test = any(has_labelled(each, "test") for each in sources)
            name, listing = take_split(
                sources, *(("test", "validation") if has_test else ("validation", "test")), "all"
            )
            checked, notes = check_labelled(listing, name)
            notes += notes_of(sources)
            examples = numbered(checked.pictures, described.classes, name, nameless=described.class_names is None)
        hosts.agree({"the data's fingerprint": examples.fingerprint(checked)[:12]})
        scores = self._score(examples, name, notes, 1)
        means = {key: float(getattr(scores, key).mean(dtype=np.float64)) for key in ("loss", "top1", "top5")}
        return {**means, "examples": len(examples.pictures), "unreadable": len(checked.unreadable)}

    def predict(self, top: int) -> list[dict[str, Any]]:
        """The fields of a `Prediction` for each picture, in order."""
        sources = open_sources(self._data.path, self._data, needs_labels=False)
        name, listing = take_split(sources, "all")
        name = name if len(sources) <= 3 else counted(len(sources), "path")
        checked, classes = check(listing.pictures, name), self._description.classes
        examples = Labelled(checked.pictures, np.zeros(len(checked.pictures), np.int32))
        scores = self._score(examples, name, checked.notes(name) + notes_of(sources), top)
        rows, results = zip(scores.guesses.tolist(), scores.probabilities.tolist(), strict=True), []
        for picture in listing.pictures:
            error = checked.unreadable.get(picture.name)
            best = [] if error else [(classes[guess], odds) for guess, odds in zip(*next(rows), strict=True)]
            results.append(prediction(picture.name, best, error))
        return results
