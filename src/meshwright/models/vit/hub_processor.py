"""transformers' preprocessor_config.json, read and written."""

import math
from pathlib import Path
from typing import Any

from meshwright.config.classify import Preprocessing
from meshwright.io.account import Account
from meshwright.io.files import read_optional_json
from meshwright.models.hub_keys import Keys
from meshwright.models.vit.config import VitConfig

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")  # By Pillow's numbers.
_HALVES = ([0.5] * 3, [0.5] * 3)
_OPENAI = ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
# By the start of a processor's name: whether it crops, its filter, and its mean and deviation.
_DEFAULTS = {
    "ViT": (False, "bilinear", _HALVES),
    "Siglip": (False, "bicubic", _HALVES),
    "Siglip2": (False, "bilinear", _HALVES),
    "Bit": (True, "bicubic", _OPENAI),
    "CLIP": (True, "bicubic", _OPENAI),
    "VideoMAE": (True, "bilinear", _HALVES),
}
_USUAL = {"vit": "ViT", "dinov2": "Bit", "clip": "CLIP", "xclip": "VideoMAE", "siglip": "Siglip", "siglip2": "Siglip2"}


def read_preprocessing(folder: Path, kind: str, patch_size: int, image_size: int, account: Account) -> dict[str, Any]:
    """The fields of a `Preprocessing`. `image_size` is the one that the weights are for."""
    values = read_optional_json(folder / "preprocessor_config.json")
    values = values or read_optional_json(folder / "processor_config.json").get("image_processor") or {}
    if not values:
        account.guess(f"it has no preprocessor_config.json, so images get {_USUAL[kind]}ImageProcessor's defaults")
    keys = Keys(values, f"{folder}/preprocessor_config.json")
    named = str(values.get("image_processor_type") or values.get("feature_extractor_type"))
    crops, interpolation, (mean, std) = _DEFAULTS[
        max((each for each in _DEFAULTS if named.startswith(each)), default=_USUAL[kind])
    ]

    keys.require(do_resize=True, do_rescale=True)
    if not math.isclose(keys.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        raise keys.error("only a rescale_factor of 1/255 is supported")
    resample = keys.read("resample", _FILTERS.index(interpolation), int)
    if not 0 <= resample < len(_FILTERS):
        raise keys.error(f"resample = {resample} is not supported")
    normalises = keys.switch("do_normalize", True)
    fields = {
        "interpolation": _FILTERS[resample],
        "mean": values.get("image_mean", mean) if normalises else 0,
        "std": values.get("image_std", std) if normalises else 1,
        "crop": 1,
    }
    if kind == "siglip2":
        side = math.isqrt(keys.count("max_num_patches", 256))
        return fields | {"framing": "aspect", "patch_size": patch_size, "image_size": side * patch_size}
    return fields | _read_framing(keys, crops, image_size)


def _read_framing(keys: Keys, crops_by_default: bool, image_size: int) -> dict[str, Any]:
    def sides(key: str) -> dict[str, int]:
        size = keys.read(key, None, int | dict[str, int | None] | None) or image_size
        if isinstance(size, dict):
            return {name: each for name, each in size.items() if each}
        return {"shortest_edge": size} if crops_by_default and key == "size" else {"height": size, "width": size}

    resized = sides("size")
    crops = keys.read("do_center_crop", None, bool | None)
    final = sides("crop_size") if (crops_by_default if crops is None else crops) else resized
    side = final.get("height", 0)
    if side == final.get("width") and final == resized:
        return {"framing": "whole", "image_size": side}
    if side == final.get("width") and resized.keys() == {"shortest_edge"} and side <= resized["shortest_edge"]:
        return {"framing": "centre", "image_size": side, "crop": side / resized["shortest_edge"]}
    raise keys.error("only resizing to a square, or by the short side with a square cut from the centre, is supported")


def processor_values(config: VitConfig, preprocessing: Preprocessing) -> dict[str, Any]:
    size = preprocessing.image_size
    square = {"height": size, "width": size}
    crops = preprocessing.framing == "centre"
    processor = _USUAL[config.kind]
    if _DEFAULTS[processor][0] != crops:
        processor = "Bit" if crops else "ViT"
    values = {
        "image_processor_type": f"{processor}ImageProcessor",
        "do_resize": True,
        "resample": _FILTERS.index(preprocessing.interpolation),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if patch := preprocessing.patch_size:
        return values | {"patch_size": patch, "max_num_patches": (size // patch) ** 2}
    if crops:
        return values | {
            "size": {"shortest_edge": preprocessing.short_side},
            "do_center_crop": True,
            "crop_size": square,
        }
    return values | {"size": square}
