"""Where a classifier comes from: a name, timm's files, or a run."""

import abc
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from jax.sharding import Mesh
from pydantic import model_validator

from meshwright.config import ClassifyConfig
from meshwright.config.classify import ClassifierModel, NumClasses, Preprocessing
from meshwright.config.fields import Section
from meshwright.config.load import validated
from meshwright.errors import InputError, suggest
from meshwright.io.files import read_json
from meshwright.models.coatnet.config import ARCHITECTURES, CoAtNetConfig
from meshwright.models.coatnet.model import CoAtNet
from meshwright.models.coatnet.timm import TimmWeights, is_timm, read_description
from meshwright.models.loader import find_checkpoint
from meshwright.nn.weights import Arrays, Weight, initialise, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.registry import wrong_kind
from meshwright.store.model_files import find_model
from meshwright.store.run_folder import RunFolder
from meshwright.store.run_weights import StoredWeights, resized
from meshwright.tasks.classify.task import divide


class Description(Section):
    """All of a classifier but its weights. A run keeps it as model/config.json."""

    format_version: Literal[1] = 1
    name: str
    architecture: CoAtNetConfig
    preprocessing: Preprocessing
    num_classes: NumClasses
    class_names: list[str] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        size, unit = self.preprocessing.image_size, self.architecture.reduction
        if size % unit:
            raise ValueError(f"takes sizes that are multiples of {unit}, such as {size + -size % unit}, not {size}")
        if self.class_names is not None and len(self.class_names) != self.num_classes:
            raise ValueError(f"has {self.num_classes:,} classes and {len(self.class_names):,} names")
        return self

    @property
    def classes(self) -> list[str]:
        return self.class_names or [str(each) for each in range(self.num_classes)]

    def blueprint(self) -> CoAtNet:
        return CoAtNet.blueprint(self.architecture, self.preprocessing.image_size, self.num_classes)

    def changed(self, preprocessing: Mapping[str, Any], **values: Any) -> "Description":
        """Of `preprocessing`, what is None stays as it is."""
        given = {key: value for key in Preprocessing.model_fields if (value := preprocessing.get(key)) is not None}
        values["preprocessing"] = self.preprocessing.model_dump() | given
        return validated(Description, self.model_dump() | values, self.name)


class Source(abc.ABC):
    description: Description
    reference: str | None = None  # Good from any working directory.

    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def load(self, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        """In float32. `weights` may be those of another image size."""


class Fresh(Source):
    def __init__(self, model: ClassifierModel, seed: int) -> None:
        if model.name not in ARCHITECTURES:
            raise InputError(f"There is no classifier {model.name!r}.", suggest(str(model.name), ARCHITECTURES))
        values = {
            "name": model.name,
            "architecture": ARCHITECTURES[model.name] | (model.architecture or {}),
            "preprocessing": {"image_size": 32, "crop": 1} if model.name == "coatnet-tiny" else {},
            "num_classes": 1000,
        }
        self.description, self._seed = validated(Description, values, "The model"), seed

    def fingerprint(self) -> str:
        return "fresh"

    def load(self, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        return initialise(weights, mesh, self._seed)


class Timm(Source):
    def __init__(self, reference: str) -> None:
        self._files = find_model(reference)
        if not is_timm(self._files.folder):
            raise InputError(f"{reference} is not an image classifier.", "Name a run, or one of timm's CoAtNets.")
        values = read_description(read_json(self._files.folder / "config.json"), reference)
        self.description, self.reference = validated(Description, values, reference), self._files.reference

    @functools.cached_property
    def _weights(self) -> TimmWeights:
        return TimmWeights(self._files.weight_files(), self.description.blueprint())

    def fingerprint(self) -> str:
        return self._weights.fingerprint

    def load(self, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        return {
            name: everywhere(resized(self._weights.read(name), spec, "bilinear"), sharding_for(spec.axes, mesh))
            for name, spec in weights.items()
        }


class FromRun(Source):
    def __init__(self, run: RunFolder, step: int | None) -> None:
        config, _ = run.read()
        if not isinstance(config, ClassifyConfig):
            raise wrong_kind(run.location, config.recipe, "an image classifier")
        place = run.model_folder / "config.json"
        self.description = validated(Description, read_json(place), str(place))
        held = named(self.description.blueprint())
        self._stored = StoredWeights(run, step, held, divide(held, config.model)[1])
        self.reference = self._stored.reference

    def fingerprint(self) -> str:
        return self._stored.fingerprint("head.bias")

    def load(self, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        return self._stored.load(weights, mesh)


def open_classifier(reference: str | Path) -> Source:
    if str(reference).lower() in ARCHITECTURES and not Path(reference).exists():
        raise InputError(
            f"{reference} is an architecture, and has no trained weights.",
            "Name a run, or weights such as timm/coatnet_0_rw_224.sw_in1k. To train from scratch: "
            f"meshwright train coatnet-0 model.name={reference} data.path=DATA --out RUN",
        )
    run, step = find_checkpoint(reference)
    return FromRun(run, step) if run.exists() else Timm(str(reference))


def source_of(config: ClassifyConfig) -> Source:
    return open_classifier(config.model.path) if config.model.path else Fresh(config.model, config.seed)
