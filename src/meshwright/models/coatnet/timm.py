"""CoAtNets as timm saves them: a config.json, and safetensors under timm's names."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright.config.classify import Preprocessing
from meshwright.errors import InputError
from meshwright.models.coatnet.config import ARCHITECTURES, CoAtNetConfig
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
    "offsets.hidden": "attn.rel_pos.mlp.fc1",
    "offsets.bias": "attn.rel_pos.mlp.fc2",
    "attention_gain": "ls1.gamma",
    "mlp_gain": "ls2.gamma",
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
_TIMM_NAMES = [each for each in ARCHITECTURES if "_" in each]
_BASE = "coatnet_0_224"  # Any other architecture is this one, with `model_args`.
# Those arguments: our field for each, and timm's spelling of its values where that differs.
_ARGUMENTS: dict[str, tuple[str, dict[Any, Any]]] = {
    "stem_width": ("stem", {}),
    "embed_dim": ("widths", {}),
    "depths": ("depths", {}),
    "block_type": ("kinds", {}),
    "transformer_dim_head": ("head_width", {}),
    "conv_stride_mode": ("stride_in", {"depthwise": "dw"}),
    **dict.fromkeys(("conv_pool_type", "transformer_pool_type"), ("pool", {"max": "max2", "average": "avg2"})),
    **dict.fromkeys(("conv_expand_output", "transformer_expand_first"), ("widen_first", {})),
    "conv_act_layer": ("activation", {}),
    "conv_pre_norm_act": ("pre_activation", {}),
    "conv_attn_early": ("excite_early", {}),
    "conv_attn_act_layer": ("excite_activation", {}),
    "conv_output_bias": ("convolution_bias", {}),
    "transformer_shortcut_bias": ("attention_shortcut_bias", {}),
}


def _arguments(config: CoAtNetConfig) -> dict[str, Any]:
    """Those that make this architecture of `_BASE`."""
    values = config.model_dump(mode="json")
    arguments = {
        key: names.get(values[ours], values[ours]) if names else values[ours]
        for key, (ours, names) in _ARGUMENTS.items()
    }
    return arguments | {
        "head_hidden_size": config.widths[-1] if config.hidden_head else None,
        "transformer_init_values": 1e-6 if config.layer_scale else None,
        "transformer_rel_pos_type": "mlp" if config.offset_mlp else "bias",
        "transformer_rel_pos_dim": config.offset_mlp or 512,
    }


def _own_architecture(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """The inverse of `_arguments`, if that could have given these."""
    try:
        values = {}
        for key, (ours, names) in _ARGUMENTS.items():
            values[ours] = next((name for name, theirs in names.items() if theirs == arguments[key]), arguments[key])
        values.update(
            strides=[2] * len(values["depths"]),
            hidden_head=bool(arguments["head_hidden_size"]),
            layer_scale=bool(arguments["transformer_init_values"]),
            offset_mlp=arguments["transformer_rel_pos_dim"] if arguments["transformer_rel_pos_type"] == "mlp" else None,
        )
        return values if _arguments(CoAtNetConfig(**values)).items() <= arguments.items() else None
    except (KeyError, TypeError, ValueError):
        return None


def config_values(config: CoAtNetConfig, preprocessing: Preprocessing, classes: list[str]) -> dict[str, Any]:
    """The inverse of `read_description`."""
    if set(config.strides) != {2}:
        raise InputError(
            "timm halves the image in every stage of a CoAtNet, and this one does not.", "Use --format onnx."
        )
    size = preprocessing.image_size
    name = next((each for each in _TIMM_NAMES if CoAtNetConfig.model_validate(ARCHITECTURES[each]) == config), None)
    return {
        "architecture": name or _BASE,
        "num_classes": len(classes),
        "num_features": config.widths[-1],
        "global_pool": "avg",
        "label_names": classes,
        "model_args": {"img_size": size} | ({} if name else _arguments(config)),
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "fixed_input_size": True,
            "crop_mode": "center",
            **{theirs: getattr(preprocessing, ours) for theirs, ours in _PREPROCESSING.items()},
            "num_classes": len(classes),
            "pool_size": [size // config.reduction] * 2,
            "first_conv": "stem.conv1",
            "classifier": "head.fc",
        },
    }


def is_timm(values: Mapping[str, Any]) -> bool:
    return isinstance(values.get("architecture"), str) and "pretrained_cfg" in values


def read_description(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """timm's config.json, in the keys of a run's."""
    name = values["architecture"]
    if name not in _TIMM_NAMES:
        raise InputError(f"{place} is a {name}, which Meshwright cannot build.", f"It reads: {', '.join(_TIMM_NAMES)}.")
    theirs = values["pretrained_cfg"] if isinstance(values["pretrained_cfg"], dict) else {}
    size = theirs.get("input_size", [3, 224, 224])
    plain = isinstance(size, list) and len(size) == 3 and size[0] == 3 and size[1] == size[2]
    if not plain or theirs.get("crop_mode", "center") != "center":
        raise InputError(f"{place} does not take a square from the centre of a colour image.", _AS_PUBLISHED)
    arguments = {"global_pool": values.get("global_pool", "avg"), **(values.get("model_args") or {})}
    own = _own_architecture(arguments)
    followed = (*_HARMLESS, *(_arguments(CoAtNetConfig(**own)) if own else ()))
    for key, value in arguments.items():
        if key not in followed and (key, value) != ("global_pool", "avg"):
            raise InputError(f"{place} sets {key}={value}, which Meshwright cannot follow.", _AS_PUBLISHED)
    names = values.get("label_names")
    return {
        "name": name,
        "architecture": own or ARCHITECTURES[name],
        "preprocessing": {
            "image_size": size[1],
            **{ours: theirs[key] for key, ours in _PREPROCESSING.items() if key in theirs},
        },
        "num_classes": values.get("num_classes", theirs.get("num_classes", 1000)),
        "class_names": names if isinstance(names, list) else None,
        "multi_label": values.get("problem_type") == "multi_label_classification",
    }


def _their_names(model: CoAtNet) -> Iterator[tuple[str, str]]:
    config = model.config
    places = [f"stages.{stage}.blocks.{index}" for stage, depth in enumerate(config.depths) for index in range(depth)]
    gate = "se_early" if config.excite_early else "se"
    for name in named(model):
        if match := re.fullmatch(r"blocks\.(\d+)\.(offsets\.\w+|\w+)\.?(\w*)", name):
            index = int(match[1])
            part = match[2]
            leaf = match[3]
            first_norm = "norm1.norm" if model.blocks[index].shape.stride == 2 else "norm1"
            inner = {**_IN_BLOCKS, "attention_norm": first_norm, "squeeze": f"{gate}.fc1", "excite": f"{gate}.fc2"}
            yield name, f"{places[index]}.{inner[part]}{_LEAVES[leaf]}"
        else:
            part, _, leaf = name.partition(".")
            yield name, {**_OUTSIDE, "final_norm": "head.norm" if config.hidden_head else "norm"}[part] + _LEAVES[leaf]


def _file_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """In timm, all the linear layers of a block are convolutions."""
    if len(shape) == 4:
        return (shape[3], shape[2], *shape[:2])
    if name.endswith("depthwise"):
        return (shape[2], 1, *shape[:2])
    if name.endswith("offsets"):
        return (shape[1] * shape[2], shape[0])
    return (*shape[::-1], 1, 1) if len(shape) == 2 and name.startswith("blocks.") and ".offsets." not in name else None


def timm_weights(files: ModelFiles, model: CoAtNet) -> SafetensorsWeights:
    return SafetensorsWeights(files, timm_tensors(model), order=named(model), not_weights=_NOT_WEIGHTS)


def timm_tensors(model: CoAtNet) -> list[Tensor]:
    weights = named(model)
    parts = defaultdict(list)
    for ours, theirs in _their_names(model):
        parts[theirs].append(ours)
    tensors = []
    for theirs, names in parts.items():
        run = model.config.head_width if len(names) > 1 else 0  # Query, key and value are fused head by head.
        tensor = Tensor(theirs, tuple(names), weights[names[0]].shape, transposed=True, run=run)
        tensors.append(dataclasses.replace(tensor, file_shape=_file_shape(names[0], tensor.joined_shape)))
    return tensors
