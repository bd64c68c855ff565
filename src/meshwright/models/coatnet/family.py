"""CoAtNet image classifiers: one of timm's, a run of ours, or a fresh one."""

import functools
from typing import Self

from pydantic import model_validator

from meshwright.config.classify import ClassifierSettings, ClassifyConfig, NumClasses, Preprocessing
from meshwright.config.load import preset_names, validated, with_changes
from meshwright.errors import InputError, suggest
from meshwright.models.coatnet.config import ARCHITECTURES, CoAtNetConfig
from meshwright.models.coatnet.model import CoAtNet
from meshwright.models.coatnet.timm import is_timm, read_description, timm_weights
from meshwright.models.family import ModelDescription
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import ImageFamily
from meshwright.models.media.imagenet import imagenet_names
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Weights, named
from meshwright.store.location import Location
from meshwright.store.weight_source import FreshWeights


class CoAtNetDescription(ModelDescription):
    architecture: CoAtNetConfig
    preprocessing: Preprocessing
    num_classes: NumClasses
    class_names: list[str] | None = None
    multi_label: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        size = self.preprocessing.image_size
        unit = self.architecture.reduction
        if size % unit:
            raise ValueError(f"takes sizes that are multiples of {unit}, such as {size + -size % unit}, not {size}")
        if self.class_names is not None and len(self.class_names) != self.num_classes:
            raise ValueError(f"has {self.num_classes:,} classes and {len(self.class_names):,} names")
        return self

    def blueprint(self) -> CoAtNet:
        return CoAtNet.blueprint(self.architecture, self.preprocessing.image_size, self.num_classes)

    def identity(self) -> tuple[str, str]:
        later = {key for key in ("layer_scale", "offset_mlp") if not getattr(self.architecture, key)}
        fields = self.model_dump_json(include={"architecture", "class_names"}, exclude={"architecture": later})
        return "architecture or class list", fields

    @property
    def probe_weight(self) -> str:
        return "head.bias"

    def untrained(self, settings: ClassifierSettings) -> Weights:
        weights = named(self.blueprint())

        def is_trained(name: str) -> bool:
            if settings.freeze_backbone:
                return name.startswith("head.")
            in_batch_norm = f"{name.rpartition('.')[0]}.variance" in weights
            return not is_statistic(name) and not (settings.freeze_norms and in_batch_norm)

        return {name: spec for name, spec in weights.items() if not is_trained(name)}


class CoAtNetModel(ImageFamily[CoAtNetDescription]):
    architectures = ARCHITECTURES

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if location.recipe:  # A vision transformer's run has this recipe too, and its architecture has a kind.
            return location.recipe == cls.recipe and "kind" not in location.description.get("architecture", {})
        return is_timm(location.description)

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        reference = location.reference
        if location.recipe:
            return cls.from_run(location, CoAtNetDescription)
        if location.names_one_of(ARCHITECTURES):
            is_preset = reference.lower() in preset_names()
            config = reference if is_preset else f"coatnet-0 model.name={reference}"
            raise InputError(
                f"{reference} is an architecture, and has no trained weights.",
                "Name a run, or weights such as timm/coatnet_0_rw_224.sw_in1k. To train from scratch: "
                f"meshwright train {config} data.path=DATA --out RUN",
            )
        if not is_timm(location.description):
            return super().open(location, loader)
        description = validated(CoAtNetDescription, read_description(location.description, reference), reference)
        return cls(description, timm_weights(location.files, description.blueprint()), description)

    @classmethod
    def fresh(cls, config: ClassifyConfig) -> Self:
        name = config.model.name
        if name not in ARCHITECTURES:
            raise InputError(f"There is no classifier {name!r}.", suggest(str(name), ARCHITECTURES))
        values = {
            "name": name,
            "architecture": with_changes(ARCHITECTURES[name], config.model.architecture),
            "preprocessing": {"image_size": 32, "crop": 1} if name == "coatnet-tiny" else {},
            "num_classes": 1000,
        }
        return cls(validated(CoAtNetDescription, values, "The model"), FreshWeights(config.seed))

    @property
    def has_head(self) -> bool:
        return True

    @functools.cached_property
    def classes(self) -> list[str]:
        """timm saves no names for ImageNet's classes, and knows them by their number."""
        count = self.description.num_classes
        names = self.description.class_names or (imagenet_names() if count == 1000 else None)
        return names or [str(each) for each in range(count)]
