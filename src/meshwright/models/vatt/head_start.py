"""Starts a fresh VATT's video tower from an image model, and its text tower from a text encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.models.t5.hub import T5Files
from meshwright.models.vit.family import DualEncoderModel, VitFamily, VitModel
from meshwright.nn.weights import Arrays, Weights, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.location import Location
from meshwright.store.weight_source import FreshWeights, WeightSource, digest, one_device_mesh

_VIDEO = "towers.video.image."
_TEXT = "towers.text.encoder."
_SIZES = {"layers", "width", "mlp", "heads"}


def _vit(location: Location) -> VitFamily | None:
    return next((each.open(location) for each in (VitModel, DualEncoderModel) if each.recognises(location)), None)


def open_image_model(reference: str) -> VitFamily:
    location = Location(reference)
    model = _vit(location)
    if model is None or model.medium != "image" or model.architecture.vision.position_side:
        _ = location.recipe or location.files  # It may say that there is no such model.
        raise InputError(
            f"model.video_from is {reference}, which is not a ViT, DINOv2, CLIP or SigLIP of a fixed size.",
            "Name one such as facebook/dinov2-small.",
        )
    return model


def open_text_model(reference: str) -> VitFamily | T5Files:
    location = Location(reference)
    model = _vit(location)
    if model and model.reads_text:
        return model
    if location.description.get("model_type") in ("t5", "mt5"):
        return T5Files(reference)
    _ = location.recipe or location.files
    raise InputError(
        f"model.text_from is {reference}, which is not a CLIP, a SigLIP or a T5.",
        "Name one such as google/siglip-base-patch16-224 or google/flan-t5-small.",
    )


@dataclass
class HeadStartWeights(WeightSource):
    """Whatever is not from one of the two models is fresh."""

    fresh: FreshWeights
    image: VitFamily | None
    text: VitFamily | T5Files | None

    @property
    def tokenizer_folder(self) -> Path:
        return self.text.folder if self.text else Path()

    @property
    def references(self) -> dict[str, str | None]:
        """The settings that name the two, from any working directory."""
        models = {"model.video_from": self.image, "model.text_from": self.text}
        return {key: model.weights.reference if model else None for key, model in models.items()}

    def changes(self, architecture: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the two make of an architecture, and of its clips."""
        if architecture.get("shared"):
            raise InputError("A shared backbone cannot start from two models.", "Choose another, such as vatt-small.")
        start: dict[str, Any] = {}
        changed: dict[str, Any] = {"head_start": start}
        clip = {}
        if image := self.image:
            config = image.architecture
            start.update(image.preprocessing.model_dump(include={"mean", "std"}), video=config.model_dump())
            changed["video"] = config.vision.model_dump(include=_SIZES)
            changed["video_patch"] = (architecture.get("video_patch", [4])[0], config.vision.patch_size)
            clip["image_size"] = image.preprocessing.image_size // config.vision.patch_size * config.vision.patch_size
        if isinstance(self.text, T5Files):
            t5 = self.text.config
            start["t5"] = t5.model_dump()
            changed["text"] = {
                "layers": t5.num_layers,
                "width": t5.d_model,
                "mlp": t5.d_ff,
                "heads": t5.d_model // t5.d_kv or 1,
            }
            clip["words"] = 32
        elif self.text and (text := self.text.architecture.text):
            start["text"] = self.text.architecture.model_dump()
            changed["text"] = text.model_dump(include=_SIZES)
            clip["words"] = text.length
            if image and image.weights.reference == self.text.weights.reference:
                start["aligned"] = True
                changed["video_text_width"] = image.architecture.embedding_width
        return changed, clip

    def fingerprint(self) -> str:
        text = (
            self.text.weights.fingerprint() if isinstance(self.text, VitFamily) else self.text and self.text.fingerprint
        )
        return digest([self.image and self.image.weights.fingerprint(), text])

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        video, text = (
            {name: spec for name, spec in weights.items() if name.startswith(each)} for each in (_VIDEO, _TEXT)
        )
        arrays = self.fresh.load(
            {name: spec for name, spec in weights.items() if name not in video | text}, mesh, dtype
        )
        if self.image and video:
            arrays |= self._video(self.image, video, mesh, dtype)
        if isinstance(self.text, T5Files):
            arrays |= _renamed(self.text.weights, text, _TEXT, "", mesh, dtype)
        elif self.text:
            arrays |= _renamed(self.text, text, _TEXT, "text.", mesh, dtype)
        return arrays

    @staticmethod
    def _video(image: VitFamily, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        """A token starts by seeing the middle one of its frames alone."""
        name = f"{_VIDEO}tokeniser.weight"
        arrays = _renamed(
            image, {key: each for key, each in weights.items() if key != name}, _VIDEO, "vision.", mesh, dtype
        )
        if spec := weights.get(name):
            one_frame = {name: named(image.blueprint())["vision.tokeniser.weight"]}
            kernel = np.asarray(_renamed(image, one_frame, _VIDEO, "vision.", one_device_mesh(), dtype)[name])
            inflated = np.zeros((spec.size // kernel.size, *kernel.shape), kernel.dtype)
            inflated[len(inflated) // 2] = kernel
            arrays[name] = everywhere(inflated.reshape(spec.shape), sharding_for(spec.axes, mesh))
        return arrays


def _renamed(source: Any, weights: Weights, ours: str, theirs: str, mesh: Mesh, dtype: DTypeLike) -> Arrays:
    names = {theirs + name.removeprefix(ours): name for name in weights}
    arrays = source.load({key: weights[name] for key, name in names.items()}, mesh, dtype) if names else {}
    return {names[key]: array for key, array in arrays.items()}
