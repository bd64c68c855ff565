"""Vision transformers, as transformers saves them or as a run of ours holds them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from meshwright.config.classify import PREPROCESSING_SETTINGS, Preprocessing
from meshwright.config.fields import Whole
from meshwright.config.load import validated
from meshwright.config.pairs import PairColumns
from meshwright.data.classes import distinct_names
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import copy_file
from meshwright.models.family import ModelDescription
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import READING_SETTINGS, Graph, ImageFamily, Medium
from meshwright.models.vit.config import VitConfig
from meshwright.models.vit.hub_config import KINDS, is_classifier, read_architecture, read_classes
from meshwright.models.vit.hub_processor import read_preprocessing
from meshwright.models.vit.hub_tensors import hub_weights
from meshwright.models.vit.model import Vit
from meshwright.models.vit.positions import resized_positions
from meshwright.nn.losses import unit
from meshwright.nn.weights import Arrays, Weights, named
from meshwright.parallel.sharding import Execution
from meshwright.store.location import Location
from meshwright.store.model_files import TOKENIZER_FILES
from meshwright.text.sentences import SentenceTokenizer

if TYPE_CHECKING:
    from meshwright.models.media.encoder import MediaEncoder

# What stays to be trained when the towers are frozen.
_HEADS = ("head.", "logit_", "video.", "vision.pool.", "vision.projection.", "text.projection.")


class VitDescription(ModelDescription):
    architecture: VitConfig
    preprocessing: Preprocessing
    num_classes: Whole = 0  # Of its head.
    class_names: list[str] | None = None  # Without a head, the labels that it was trained to match.
    multi_label: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        patch = self.architecture.vision.patch_size
        size = self.preprocessing.image_size
        if size < patch or (self.preprocessing.patch_size and size % patch):
            raise ValueError(f"takes sizes that are multiples of {patch}, such as {size + -size % patch}, not {size}")
        if self.num_classes and self.class_names and len(self.class_names) != self.num_classes:
            raise ValueError(f"has {self.num_classes:,} classes and {len(self.class_names):,} names")
        return self

    def blueprint(self) -> Vit:
        return Vit.blueprint(self.architecture, self.preprocessing.image_size, self.num_classes)

    def identity(self) -> tuple[str, str]:
        return "architecture or class list", self.model_dump_json(include={"architecture", "class_names"})

    @property
    def probe_weight(self) -> str:
        return "head.bias" if self.num_classes else "logit_scale"

    def untrained(self, settings: Any) -> Weights:
        def is_frozen(name: str) -> bool:
            if name.startswith("text.") and settings.freeze_text:
                return True
            return settings.freeze_backbone and not name.startswith(_HEADS)

        return {name: spec for name, spec in named(self.blueprint()).items() if is_frozen(name)}

    def for_training(self, config: Any) -> tuple[Vit, Weights]:
        """Beside adapters, a pretrained head stays as it is."""
        blueprint, frozen = super().for_training(config)
        if not (config.lora.rank and blueprint.text):
            return blueprint, frozen
        plain = self.blueprint()
        frozen = {name: spec for name, spec in named(plain).items() if not name.startswith("logit_")}
        return dataclasses.replace(blueprint, text=plain.text) if config.model.freeze_text else blueprint, frozen


class VitFamily(ImageFamily[VitDescription]):
    fine_tuning_lr = 2e-5
    head_lr_scale = 50.0

    @classmethod
    def builds(cls, config: Any) -> bool:
        return False

    @classmethod
    def fresh(cls, config: Any) -> Self:
        raise InputError("A vision transformer starts from pretrained weights.", "Give it a model.path.")

    @classmethod
    def open(cls, location: Location, loader: ModelLoader | None = None) -> Self:
        if location.recipe:
            return cls.from_run(location, VitDescription, folder=location.run.model_folder)
        files = location.files
        files.fetch_processor()
        values = location.description
        place = location.reference
        account = Account()
        architecture, native_size = read_architecture(values, place, account)
        patch_size = architecture["vision"]["patch_size"]
        preprocessing = read_preprocessing(files.folder, architecture["kind"], patch_size, native_size, account)
        classes = read_classes(values, place)
        if classes.get("class_names"):
            classes["class_names"] = distinct_names(classes["class_names"])

        fields = {"name": Path(place.partition("@")[0]).name, "architecture": architecture, **classes}
        description = validated(VitDescription, fields | {"preprocessing": preprocessing}, place)
        native = {} if description.preprocessing.patch_size else {"image_size": native_size}
        stored = validated(VitDescription, fields | {"preprocessing": preprocessing | native}, place)
        notes = tuple(account.notes(place))
        return cls(description, hub_weights(files, stored.blueprint()), stored, notes=notes, folder=files.folder)

    @property
    def architecture(self) -> VitConfig:
        return self.description.architecture

    @property
    def head_dims(self) -> list[int]:
        return [shape.width // shape.heads for shape in (self.architecture.vision, self.architecture.text) if shape]

    @property
    def classes(self) -> list[str]:
        return self.description.class_names or [str(each) for each in range(self.description.num_classes)]

    @property
    def has_head(self) -> bool:
        return self.description.num_classes > 0

    @property
    def reads_text(self) -> bool:
        return self.architecture.text is not None

    @functools.cached_property
    def tokenizer(self) -> SentenceTokenizer:
        text = self.architecture.text
        assert text is not None
        return SentenceTokenizer(self.folder, text.length, text.vocab_size)

    def tokens(self, sentences: Sequence[str]) -> np.ndarray:
        return self.tokenizer.encode(sentences)

    def check_sentences(self, sentences: Sequence[str]) -> list[str]:
        return self.tokenizer.notes(sentences)

    def resized(self, name: str, table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return resized_positions(table, shape[0], self.architecture.num_leading)

    def with_classes(self, names: list[str], stated: int | None, multi_label: bool = False) -> Self:
        classifier = super().with_classes(names, stated, multi_label)
        return classifier.changed(architecture=self.architecture.without_text().model_dump())

    def write_files(self, folder: Path) -> None:
        super().write_files(folder)
        if self.reads_text:
            copy_tokenizer(self.folder, folder)

    def graphs(self, network: Vit, execution: Execution) -> dict[str, Graph]:
        if self.architecture.vision.position_side:
            raise InputError(f"{self.name} keeps each image's shape, which a square input cannot.", "Use --format hf.")
        graphs = super().graphs(network, execution)
        size = self.preprocessing.image_size

        def of_clips(pixel_values: jax.Array) -> Arrays:
            outputs = network.outputs({"pixels": pixel_values.transpose(0, 1, 3, 4, 2)}, execution)
            return {"embedding": outputs["video_for_text"]}

        def of_text(input_ids: jax.Array) -> Arrays:
            return {"embedding": unit(network.embed_text(input_ids.astype(jnp.int32), execution))}

        if video := self.architecture.video:
            graphs["model"] = Graph(of_clips, {"pixel_values": ((video.frames, 3, size, size), "float32")})
        if text := self.architecture.text:
            graphs["text"] = Graph(of_text, {"input_ids": ((text.length,), "int64")})
        return graphs

    def input_recipe(self) -> dict[str, Any]:
        recipe = super().input_recipe()
        if video := self.architecture.video:
            recipe["frames_spread_evenly"] = video.frames
        return recipe | ({"text": self.tokenizer.recipe()} if self.reads_text else {})


def copy_tokenizer(source: Path, target: Path) -> None:
    for name in (*TOKENIZER_FILES, "spiece.model"):
        if (source / name).exists():
            copy_file(source / name, target / name)


class VitModel(VitFamily):
    """ViT and DINOv2, and any classifier that is made from one of the family."""

    what = "an image model"

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if location.recipe:
            return location.recipe == cls.recipe
        kind = str(location.description.get("model_type"))
        return kind in ("vit", "dinov2") or (kind in KINDS and is_classifier(location.description))


class DualEncoderModel(VitFamily):
    """CLIP, SigLIP and X-CLIP."""

    recipe = "pairs"
    what = "a model of images or clips with text"
    example = "pair"
    first_command = 'predict {} FOLDER --text "SENTENCE"'
    settings = (
        *PREPROCESSING_SETTINGS,
        *(f"columns.{each}" for each in PairColumns.model_fields),
        *READING_SETTINGS,
        "clip_seconds",
        "subtitles",
    )

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if location.recipe:
            return location.recipe == cls.recipe
        return str(location.description.get("model_type")) in KINDS and not VitModel.recognises(location)

    @property
    def medium(self) -> Medium:
        return "clip" if self.architecture.video else "image"

    def encoder(self, execution: Execution, data: Any, network: Any = None) -> "MediaEncoder":
        if self.medium == "image":
            return super().encoder(execution, data, network)
        self.require_extra()
        from meshwright.models.vit.clip_encoding import XClipEncoder

        return XClipEncoder(self, execution, data, network)
