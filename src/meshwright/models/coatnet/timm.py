"""Reads the CoAtNets that timm saves: a config.json, and safetensors under timm's names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.models.coatnet.config import ARCHITECTURES
from meshwright.models.coatnet.model import CoAtNet
from meshwright.nn.weights import named
from meshwright.store.model_files import ModelFiles
from meshwright.store.tensor_map import SafetensorsWeights, Tensor

_OUTSIDE = {
    "stem_first": "stem.conv1.weight",
    "stem_norm": "stem.norm1",
    "stem_second": "stem.conv2.weight",
    "hidden": "head.pre_logits.fc",
    "head": "head.fc",
}
_IN_BLOCKS = {
    "shortcut": "shortcut.expand",
    "pre_norm": "pre_norm",
    "expand": "conv1_1x1",
    "expand_norm": "norm1",
    "depthwise": "conv2_kxk.weight",
    "depthwise_norm": "norm2",
    "project": "conv3_1x1",
    **dict.fromkeys(("query", "key", "value"), "attn.qkv"),
    "offsets": "attn.rel_pos.relative_position_bias_table",
    "output": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_LEAVES = {"": "", "weight": ".weight", "bias": ".bias", "mean": ".running_mean", "variance": ".running_var"}
_NOT_WEIGHTS = r".*\.(num_batches_tracked|relative_position_index)"

_HARMLESS = ("num_classes", "in_chans", "img_size", "drop_rate", "drop_path_rate")  # Stated elsewhere, or for training.
_AS_PUBLISHED = "Use the model as timm publishes it."
_PREPROCESSING = {"crop_pct": "crop", "interpolation": "interpolation", "mean": "mean", "std": "std"}


def is_timm(values: Mapping[str, Any]) -> bool:
    return isinstance(values.get("architecture"), str) and "pretrained_cfg" in values


def read_description(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """timm's config.json, in the keys of a run's."""
    name = values["architecture"]
    known = [each for each in ARCHITECTURES if "_" in each]
    if name not in known:
        raise InputError(f"{place} is a {name}, which Meshwright cannot build.", f"It reads: {', '.join(known)}.")
    theirs = values["pretrained_cfg"] if isinstance(values["pretrained_cfg"], dict) else {}
    size = theirs.get("input_size", [3, 224, 224])
    plain = isinstance(size, list) and len(size) == 3 and size[0] == 3 and size[1] == size[2]
    if not plain or theirs.get("crop_mode", "center") != "center":
        raise InputError(f"{place} does not take a square from the centre of a colour image.", _AS_PUBLISHED)
    arguments = {"global_pool": values.get("global_pool", "avg"), **(values.get("model_args") or {})}
    for key, value in arguments.items():
        if key not in _HARMLESS and (key, value) != ("global_pool", "avg"):
            raise InputError(f"{place} sets {key}={value}, which Meshwright cannot follow.", _AS_PUBLISHED)
    names = values.get("label_names")
    return {
        "name": name,
        "architecture": ARCHITECTURES[name],
        "preprocessing": {
            "image_size": size[1],
            **{ours: theirs[key] for key, ours in _PREPROCESSING.items() if key in theirs},
        },
        "num_classes": values.get("num_classes", theirs.get("num_classes", 1000)),
        "class_names": names if isinstance(names, list) else None,
    }


def _their_names(model: CoAtNet) -> Iterator[tuple[str, str]]:
    config = model.config
    places = [f"stages.{stage}.blocks.{index}" for stage, depth in enumerate(config.depths) for index in range(depth)]
    gate = "se_early" if config.excite_early else "se"
    for name in named(model):
        if match := re.fullmatch(r"blocks\.(\d+)\.(\w+)\.?(\w*)", name):
            index = int(match[1])
            part = match[2]
            leaf = match[3]
            first_norm = "norm1.norm" if model.blocks[index].shape.stride == 2 else "norm1"
            inner = {**_IN_BLOCKS, "attention_norm": first_norm, "squeeze": f"{gate}.fc1", "excite": f"{gate}.fc2"}
            yield name, f"{places[index]}.{inner[part]}{_LEAVES[leaf]}"
        else:
            part, _, leaf = name.partition(".")
            yield name, {**_OUTSIDE, "final_norm": "head.norm" if config.hidden_head else "norm"}[part] + _LEAVES[leaf]


def timm_weights(files: ModelFiles, model: CoAtNet) -> SafetensorsWeights:
    weights = named(model)
    parts = defaultdict(list)
    for ours, theirs in _their_names(model):
        parts[theirs].append(ours)
    tensors = []
    for theirs, names in parts.items():
        run = model.config.head_width if len(names) > 1 else 0  # Query, key and value are fused head by head.
        tensors.append(Tensor(theirs, tuple(names), weights[names[0]].shape, transposed=True, run=run, reshaped=True))
    return SafetensorsWeights(files, tensors, order=weights, not_weights=_NOT_WEIGHTS)
