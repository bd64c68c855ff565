"""Where a VATT model comes from: a name, or a run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from jax.sharding import Mesh
from pydantic import model_validator

from meshwright.config import ContrastiveConfig
from meshwright.config.contrastive import ClipFormat, Task, VattModel
from meshwright.config.fields import Section, Whole
from meshwright.config.load import validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.io.files import read_json
from meshwright.models.loader import find_checkpoint, recipe_of
from meshwright.models.vatt.config import ARCHITECTURES, TINY_CLIP, VattConfig
from meshwright.models.vatt.model import Modality, Vatt
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Arrays, Weight, initialise, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.registry import wrong_kind
from meshwright.store.run_weights import StoredWeights

ONLY: dict[str, Modality] = {"action": "video", "sound": "audio"}
_FILTERS = "towers.audio.tokeniser.weight"


class Description(Section):
    """All of a model but its weights. A run keeps it as model/config.json."""

    format_version: Literal[1] = 1
    name: str
    task: Task = "pretrain"
    architecture: VattConfig
    clip: ClipFormat
    num_classes: Whole = 0
    class_names: list[str] = []
    words: list[str] = []

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        for key, unit in zip(("frames", "image_size"), self.architecture.video_patch, strict=True):
            if (size := getattr(self.clip, key)) % unit:
                raise ValueError(f"takes data.{key} in multiples of {unit}, such as {size + -size % unit}, not {size}")
        return self

    def blueprint(self) -> Vatt:
        return Vatt.blueprint(self.architecture, self.clip, ONLY.get(self.task), self.num_classes)

    def changed(self, data: Mapping[str, Any], **values: Any) -> "Description":
        """Of the clip's settings in `data`, what is None stays as it is."""
        values["clip"] = {key: value for key in ClipFormat.model_fields if (value := data.get(key)) is not None}
        return validated(Description, with_changes(self.model_dump(), values), self.name)


def untrained(weights: Mapping[str, Weight], model: VattModel) -> dict[str, Weight]:
    def is_trained(name: str) -> bool:
        return name.startswith("head.") if model.freeze_backbone else not is_statistic(name)

    return {name: spec for name, spec in weights.items() if not is_trained(name)}


def _filter_bank(length: int, width: int) -> np.ndarray:
    """Windowed sines and cosines, mel-spaced. From random filters, a model takes long to start hearing pitch."""
    pair, phase = np.divmod(np.arange(width), 2)
    cycles = 0.0875 * ((1 + 0.5 / 0.0875) ** ((pair + 1) / (pair[-1] + 2)) - 1)  # A sample, up to a half.
    waves = (
        np.cos(2 * np.pi * np.outer(np.arange(length), cycles) + phase * np.pi / 2) * np.hanning(length + 2)[1:-1, None]
    )
    return (waves * (1 + 16 * cycles) * 8 / length**0.5).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Source:
    description: Description
    stored: StoredWeights | None = None

    def fingerprint(self) -> str:
        if self.stored is None:
            return "fresh"
        return self.stored.fingerprint("head.bias" if self.description.task in ONLY else "spaces.audio.bias")

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, seed: int = 0, new_head: bool = False) -> Arrays:
        """In float32. `weights` may be those of another size of clip."""
        if self.stored is None:
            arrays = initialise(weights, mesh, seed)
            if spec := weights.get(_FILTERS):
                arrays[_FILTERS] = everywhere(_filter_bank(*spec.shape), sharding_for(spec.axes, mesh))
            return arrays
        fresh = {name: spec for name, spec in weights.items() if new_head and name.startswith("head.")}
        kept = {name: spec for name, spec in weights.items() if name not in fresh}
        return initialise(fresh, mesh, seed) | self.stored.load(kept, mesh, "cubic")

    def check_serves(self, task: str) -> None:
        if self.stored and self.description.task not in ("pretrain", task):
            raise InputError(
                f"{self.stored.reference} kept only the tower for {self.description.task}, and the task is {task}.",
                "Start from the pretraining run.",
            )


def open_trained(reference: str | Path) -> Source:
    run, step = find_checkpoint(reference)
    if not run.exists():
        raise InputError(
            f"{reference} is not a run, and no trained VATT comes with Meshwright.",
            "Name a run, or pretrain one: meshwright train vatt-tiny data.path=VIDEOS --out RUN",
        )
    config, _ = run.read()
    if not isinstance(config, ContrastiveConfig):
        raise wrong_kind(reference, recipe_of(reference), "a VATT model")
    place = run.model_folder / "config.json"
    description = validated(Description, read_json(place), str(place))
    held = named(description.blueprint())
    return Source(description, StoredWeights(run, step, held, untrained(held, config.model)))


def source_of(model: VattModel) -> Source:
    if model.path:
        return open_trained(model.path)
    if model.name not in ARCHITECTURES:
        raise InputError(f"There is no model {model.name!r}.", suggest(str(model.name), ARCHITECTURES))
    values = {
        "name": model.name,
        "architecture": with_changes(ARCHITECTURES[model.name], model.architecture),
        "clip": TINY_CLIP if model.name == "vatt-tiny" else {},
    }
    return Source(validated(Description, values, "The model"))
