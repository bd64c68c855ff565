"""Evaluates a trained classifier, and labels pictures with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshwright.config import ClassifyConfig, finetune_config
from meshwright.config.classify import Preprocessing
from meshwright.data.pictures.checking import check
from meshwright.data.pictures.labels import Labelled, check_labelled, numbered
from meshwright.errors import InputError
from meshwright.layers.weights import fill, named
from meshwright.recipes.classify.dataset import listed, open_sources
from meshwright.recipes.classify.scoring import Scores, score
from meshwright.recipes.classify.source import open_classifier
from meshwright.runtime import hosts
from meshwright.runtime.devices import Hardware
from meshwright.runtime.mesh import MeshShape, build_mesh, parse_mesh
from meshwright.runtime.sharding import Execution
from meshwright.terminal import counted, say, warn

_SETTINGS = tuple(f"data.{key}" for key in (*Preprocessing.model_fields, "columns.image", "columns.label"))


class Classifier:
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
        if others := [key for key in settings if key not in _SETTINGS]:
            raise InputError(
                f"A trained classifier has no setting {others[0]!r}.", f"It takes: {', '.join(_SETTINGS)}."
            )
        config = finetune_config(model, paths, {}, {**settings, "compute.dtype": dtype}, "classify")
        assert isinstance(config, ClassifyConfig)
        count, dtype = len(hardware.devices), config.compute.dtype or hardware.fastest_dtype
        shape = parse_mesh(mesh, count) if mesh else MeshShape(data=count)
        self._execution = Execution(build_mesh(shape, hardware.devices), jnp.dtype(dtype), hardware.platform, "plain")
        self._devices = f"{hardware}; {shape}; {dtype}"
        with hosts.together():
            self._source = open_classifier(model)
            self._description = self._source.description.changed(config.data.model_dump())
            self._sources = open_sources(paths, config.data.columns)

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
            name, listing = listed(self._sources, "test", "validation", "all")
            if not any(each.label for each in listing.pictures):  # Competitions withhold the test split's labels.
                name, listing = listed(self._sources, "validation", "test", "all")
            checked, notes = check_labelled(listing, name)
            examples = numbered(checked.pictures, described.classes, name, nameless=described.class_names is None)
        hosts.agree({"the data's fingerprint": examples.fingerprint(checked)[:12]})
        scores = self._score(examples, name, notes, 1)
        means = {key: float(getattr(scores, key).mean(dtype=np.float64)) for key in ("loss", "top1", "top5")}
        return {**means, "examples": len(examples.pictures), "unreadable": len(checked.unreadable)}

    def predict(self, top: int) -> list[dict[str, Any]]:
        """The fields of a `Prediction` for each picture, in order."""
        if top < 1:
            raise InputError(f"--top is {top}.", "Ask for one class or more.")
        name, listing = listed(self._sources, "all")
        name = name if len(self._sources) <= 3 else counted(len(self._sources), "path")
        checked, classes = check(listing.pictures, name), self._description.classes
        examples = Labelled(checked.pictures, np.zeros(len(checked.pictures), np.int32))
        scores = self._score(examples, name, checked.notes(name), top)
        rows, results = zip(scores.guesses.tolist(), scores.probabilities.tolist(), strict=True), []
        for picture in listing.pictures:
            error = checked.unreadable.get(picture.name)
            best = [] if error else [(classes[guess], odds) for guess, odds in zip(*next(rows), strict=True)]
            label, probability = best[0] if best else (None, None)
            results.append(
                {"file": picture.name, "label": label, "probability": probability, "top": dict(best), "error": error}
            )
        return results
