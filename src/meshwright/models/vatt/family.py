"""VATT models: a run of ours, or a fresh one."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from pydantic import model_validator

from meshwright.config.contrastive import ClipFormat, ClipTaskName, ContrastiveConfig, VattSettings
from meshwright.config.fields import Whole
from meshwright.config.load import validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.models.family import DescribedModel, ModelDescription
from meshwright.models.loader import ModelLoader
from meshwright.models.vatt.config import ARCHITECTURES, TINY_CLIP, VattConfig
from meshwright.models.vatt.model import Modality, Vatt
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Arrays, Weights, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.location import Location
from meshwright.store.weight_source import FreshWeights

ONLY_TOWER: dict[str, Modality] = {"action": "video", "sound": "audio"}  # What a classifier keeps, by its task.
_FILTERS = "towers.audio.tokeniser.weight"


class VattDescription(ModelDescription):
    task: ClipTaskName = "pretrain"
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
        return Vatt.blueprint(self.architecture, self.clip, ONLY_TOWER.get(self.task), self.num_classes)

    def identity(self) -> tuple[str, str]:
        fields = {"architecture", "class_names", "words"}
        return "architecture, vocabulary or class list", self.model_dump_json(include=fields)

    @property
    def probe_weight(self) -> str:
        return "spaces.audio.bias" if self.task == "pretrain" else "head.bias"

    def untrained(self, settings: VattSettings) -> Weights:
        return {
            name: spec
            for name, spec in named(self.blueprint()).items()
            if (not name.startswith("head.") if settings.freeze_backbone else is_statistic(name))
        }


class VattModel(DescribedModel[VattDescription]):
    recipe = "contrastive"
    extra = ("video", "av", "PIL", "pillow_heif")
    what = "a VATT model"
    example = "clip"
    commands = "predict, eval, finetune and plan"
    first_command = "predict {} CLIPS"
    interpolation = "cubic"

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return super().recognises(location) or location.names_one_of(ARCHITECTURES)

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        if not location.recipe:
            raise InputError(
                f"{location.reference} is not a run, and no trained VATT comes with Meshwright.",
                "Name a run, or pretrain one: meshwright train vatt-tiny data.path=VIDEOS --out RUN",
            )
        return cls.from_run(location, VattDescription)

    @classmethod
    def fresh(cls, config: ContrastiveConfig) -> Self:
        name = config.model.name
        if name not in ARCHITECTURES:
            raise InputError(f"There is no model {name!r}.", suggest(str(name), ARCHITECTURES))
        values = {
            "name": name,
            "architecture": with_changes(ARCHITECTURES[name], config.model.architecture),
            "clip": TINY_CLIP if name == "vatt-tiny" else {},
        }
        return cls(validated(VattDescription, values, "The model"), FreshWeights(config.seed))

    def for_run(self, config: ContrastiveConfig) -> Self:
        return self.changed(clip=config.data.model_dump(include=set(ClipFormat.model_fields), exclude_none=True))

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        arrays = super().load(weights, mesh, dtype)
        if self.stored is None and (spec := weights.get(_FILTERS)):
            arrays[_FILTERS] = everywhere(_filter_bank(*spec.shape), sharding_for(spec.axes, mesh))
        return arrays

    def check_serves(self, task: str) -> None:
        if self.stored and self.stored.task not in ("pretrain", task):
            raise InputError(
                f"{self.weights.reference} kept only the tower for {self.stored.task}, and the task is {task}.",
                "Start from the pretraining run.",
            )


def _filter_bank(length: int, width: int) -> np.ndarray:
    """Windowed sines and cosines, mel-spaced. From random filters, a model takes long to start hearing pitch."""
    pair, phase = np.divmod(np.arange(width), 2)
    cycles = 0.0875 * ((1 + 0.5 / 0.0875) ** ((pair + 1) / (pair[-1] + 2)) - 1)  # A sample, up to a half.
    window = np.hanning(length + 2)[1:-1, None]
    waves = np.cos(2 * np.pi * np.outer(np.arange(length), cycles) + phase * np.pi / 2) * window
    return (waves * (1 + 16 * cycles) * 8 / length**0.5).astype(np.float32)
