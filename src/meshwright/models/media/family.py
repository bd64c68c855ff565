"""What the families of image and clip models have in common."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from meshwright.config.classify import PREPROCESSING_SETTINGS, Preprocessing
from meshwright.config.load import revised
from meshwright.errors import InputError, require_extra
from meshwright.models.family import DescribedModel, Description
from meshwright.models.loader import ModelLoader
from meshwright.nn.adapters import adapter_targets
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.store.location import Location

if TYPE_CHECKING:
    from meshwright.models.media.encoder import MediaEncoder

Medium = Literal["image", "clip"]
IMAGE_EXTRA = ("vision", "PIL", "pillow_heif")
CLIP_EXTRA = ("video", "av", "PIL", "pillow_heif")
READING_SETTINGS = ("splits", "labels", "quoted", "reading", "multi_label")


class Graph(NamedTuple):
    """A function of named inputs, for an export. Each input has a type, and a shape that follows the batch's axis."""

    function: Callable[..., Arrays]
    inputs: dict[str, tuple[tuple[int, ...], str]]


@dataclass(frozen=True)
class MediaFamily(DescribedModel[Description]):
    settings: ClassVar[tuple[str, ...]]  # The keys of `data` that a trained model takes.

    notes: tuple[str, ...] = ()  # On what was guessed or left out in reading its files.
    folder: Path = Path()  # Holds its tokenizer, if it has one.

    @property
    @abc.abstractmethod
    def medium(self) -> Medium: ...

    @property
    @abc.abstractmethod
    def classes(self) -> list[str]:
        """Those of its head, or else the labels that it was trained to match. It may have none."""

    @property
    def has_head(self) -> bool:
        return bool(self.classes)

    @property
    def multi_label(self) -> bool:
        return getattr(self.description, "multi_label", False)

    @property
    def reads_text(self) -> bool:
        return False

    @property
    def witness_sentence(self) -> str:
        """Saved embeddings keep its vector, by which they know their model. So it must not change."""
        return "a red boat on a lake at dawn"

    def tokens(self, sentences: Sequence[str]) -> np.ndarray:
        """Of a model that reads text: a row for each."""
        raise NotImplementedError

    def check_sentences(self, sentences: Sequence[str]) -> list[str]:
        """Refuses those that the model can make nothing of, and gives notes on the others."""
        return []

    @abc.abstractmethod
    def encoder(self, execution: Execution, data: Any, network: Any = None) -> "MediaEncoder":
        """`data` is the section of a config of its recipe. `network` is the model with other weights than its own."""

    @abc.abstractmethod
    def graphs(self, network: Any, execution: Execution) -> dict[str, Graph]:
        """By the stem of the file that each goes into."""

    @abc.abstractmethod
    def input_recipe(self) -> dict[str, Any]:
        """How a file becomes the input of its graphs."""

    def with_classes(self, names: list[str], stated: int | None, multi_label: bool = False) -> Self:
        """It keeps its head if that has these very classes. `stated` is the config's `model.num_classes`."""
        if stated not in (None, len(names)):
            raise InputError(
                f"model.num_classes is {stated:,}, and the data has {len(names):,}.",
                "Leave it out. For images, data.class_names can list classes that the data lacks.",
            )
        new_head = not self.has_head or getattr(self.description, "class_names", None) != names
        classifier = self.changed(num_classes=len(names), class_names=names, multi_label=multi_label)
        return dataclasses.replace(classifier, new_head=new_head)

    def require_extra(self) -> None:
        """The code that reads images and video needs one, so it is imported only after this."""
        require_extra(*(IMAGE_EXTRA if self.medium == "image" else CLIP_EXTRA))

    def with_lora_chosen(self, config: Any) -> Any:
        lora = config.lora
        if not lora.rank:
            return config
        targets = adapter_targets(self.blueprint(), lora.targets)
        return revised(config, {"lora.targets": targets, "lora.alpha": lora.alpha or 2 * lora.rank})


class ImageFamily(MediaFamily[Description]):
    """A model that can learn to classify images. Its description has `preprocessing`.

    Its module has `classify` and `outputs`, which take `network_inputs`, and gives its own costs.
    """

    recipe = "classify"
    extra = IMAGE_EXTRA
    what = "an image classifier"
    example = "image"
    commands = "predict, eval, finetune, export, serve and plan"
    first_command = "predict {} IMAGE"
    settings: ClassVar[tuple[str, ...]] = (*PREPROCESSING_SETTINGS, "columns.image", "columns.label", *READING_SETTINGS)
    # When all of it is fine-tuned: the usual learning rate, and how much faster a new head learns.
    fine_tuning_lr: ClassVar[float] = 1e-4
    head_lr_scale: ClassVar[float | None] = None

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        _ = location.files  # It may say that there is no such model.
        raise InputError(
            f"{location.reference} is not an image classifier.",
            "Name a run, one of timm's CoAtNets, or a ViT, DINOv2, CLIP or SigLIP.",
        )

    @property
    def medium(self) -> Medium:
        return "image"

    @property
    def preprocessing(self) -> Preprocessing:
        return self.description.preprocessing  # type: ignore[attr-defined]

    def for_run(self, config: Any) -> Self:
        given = config.data.model_dump(include=set(PREPROCESSING_SETTINGS), exclude_none=True)
        if self.preprocessing.framing == "whole" and given.get("crop", 1) < 1:
            given["framing"] = "centre"
        return self.changed(preprocessing=given)

    def encoder(self, execution: Execution, data: Any, network: Any = None) -> "MediaEncoder":
        self.require_extra()
        from meshwright.models.media.images import ImageEncoder

        return ImageEncoder(self, execution, data, network)

    def features_of(self, pixels: Sequence[np.ndarray], execution: Execution) -> np.ndarray:
        """For each image, what a head reads or else its embedding, before that is scaled to unit length."""
        encoder = self.encoder(execution, None)
        return encoder.encode([encoder.item_of(each, "") for each in pixels]).values["features"]

    def blank_inputs(self, count: int) -> dict[str, np.ndarray]:
        size = self.preprocessing.image_size
        blank: dict[str, np.ndarray] = {"pixels": np.zeros((count, size, size, 3), np.uint8)}
        if patch := self.preprocessing.patch_size:
            blank["grids"] = np.full((count, 2), size // patch, np.int32)
        return blank

    def graphs(self, network: Any, execution: Execution) -> dict[str, Graph]:
        def run(pixel_values: jax.Array) -> Arrays:
            outputs = network.outputs({"pixels": pixel_values.transpose(0, 2, 3, 1)}, execution)
            return {"logits": outputs["logits"]} if self.has_head else {"embedding": outputs["images"]}

        size = self.preprocessing.image_size
        return {"model": Graph(run, {"pixel_values": ((3, size, size), "float32")})}

    def input_recipe(self) -> dict[str, Any]:
        preprocessing = self.preprocessing
        size = preprocessing.image_size
        resizing: dict[str, Any] = {"resize_short_side": preprocessing.short_side, "centre_crop": [size, size]}
        resizing["crop_rounding"] = "nearest" if preprocessing.framing is None else "down"
        if preprocessing.framing in ("whole", "aspect"):
            resizing = {"resize": [size, size]}
        return {"background": "white"} | resizing | preprocessing.model_dump(include={"interpolation", "mean", "std"})


def normalised(pixels: UInt8[Array, "*batch 3"], preprocessing: Preprocessing) -> Float[Array, "*batch 3"]:
    channels = (*[1] * (pixels.ndim - 1), 3)
    mean = np.array(preprocessing.mean, np.float32).reshape(channels)
    std = np.array(preprocessing.std, np.float32).reshape(channels)
    return (pixels.astype(jnp.float32) / 255 - mean) / std


def network_inputs(batch: Arrays, preprocessing: Preprocessing) -> Arrays:
    inputs = {"pixels": normalised(batch["pixels"], preprocessing)}
    return inputs | ({"grids": batch["grids"]} if "grids" in batch else {})
