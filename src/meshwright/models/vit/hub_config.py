"""transformers' config.json for the vision transformers, read and written."""

import math
from collections.abc import Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.models.hub_keys import Keys
from meshwright.models.vit.config import StackShape, VitConfig

# By `model_type`: the start of transformers' class names, and its defaults for the activation, epsilon and a patch.
KINDS = {
    "vit": ("ViT", "gelu", 1e-12, 16),
    "dinov2": ("Dinov2", "gelu", 1e-6, 14),
    "clip": ("CLIP", "quick_gelu", 1e-5, 32),
    "xclip": ("XCLIP", "quick_gelu", 1e-5, 32),
    "siglip": ("Siglip", "gelu_pytorch_tanh", 1e-6, 16),
    "siglip2": ("Siglip2", "gelu_pytorch_tanh", 1e-6, 16),
}
_SINGLE_TOWER = ("vit", "dinov2")
_LEGACY_END = 2  # Early configs have this wrong id for CLIP's last token, and transformers then goes by the largest.
# For training from scratch, for other heads and outputs, or left by old releases.
_IGNORED = (
    *("initializer_range", "initializer_factor", "layerscale_value", "logit_scale_init_value", "prompt_alpha"),
    *("drop_path_rate", "encoder_stride", "pooler_act", "pooler_output_size", "use_mask_token", "projection_dim"),
    *("apply_layernorm", "reshape_hidden_states", "out_features", "out_indices", "stage_names", "image_size"),
    *("add_cross_attention", "cross_attention_hidden_size", "is_encoder_decoder", "tie_encoder_decoder"),
    *("tie_word_embeddings", "text_config", "vision_config", "text_config_dict", "vision_config_dict"),
)


def is_classifier(values: Mapping[str, Any]) -> bool:
    return "ForImageClassification" in str(values.get("architectures"))


def read_architecture(values: Mapping[str, Any], place: str, account: Account) -> tuple[dict[str, Any], int]:
    """The fields of a `VitConfig`, and the size of image that its positions are for."""
    kind = values["model_type"]
    outer = Keys(values, place, account)
    vision = outer if kind in _SINGLE_TOWER else _section(outer, "vision_config")
    fields: dict[str, Any] = {"kind": kind, "vision": _read_vision(vision, kind)}
    image_size = vision.count("image_size", 224)
    sections = {id(each): each for each in (outer, vision)}
    if kind in _SINGLE_TOWER or is_classifier(values):
        fields["vision"]["pooled"] = False
    else:
        text = sections[0] = _section(outer, "text_config")
        fields["text"] = _read_text(text, kind)
        is_siglip = kind.startswith("siglip")
        width = text.optional_count("projection_size") or fields["text"]["width"]
        fields["projection"] = width if is_siglip else outer.count("projection_dim", 512)
    if kind == "xclip":
        fields["video"] = _read_video(outer, vision, fields["vision"])
    for keys in sections.values():
        keys.ignore(*_IGNORED)
        keys.require(pruned_heads={})
        keys.close()
    return fields, image_size


def _section(outer: Keys, key: str) -> Keys:
    """Old configs repeat a section, and there the second counts."""
    first, second = (outer.read(each, None, dict[str, Any] | None) or {} for each in (key, f"{key}_dict"))
    return Keys(first | second, f"{outer.place}, {key}", outer.account)


def _read_stack(keys: Keys, kind: str, width: int, heads: int) -> dict[str, Any]:
    _, activation, epsilon, _ = KINDS[kind]
    return {
        "layers": keys.depth("num_hidden_layers", 12),
        "width": keys.count("hidden_size", width),
        "mlp": keys.count("intermediate_size", 4 * width),
        "heads": keys.count("num_attention_heads", heads),
        "activation": keys.activation("hidden_act", activation),
        "epsilon": keys.number("layer_norm_eps", epsilon),
    }


def _read_vision(keys: Keys, kind: str) -> dict[str, Any]:
    keys.require(num_channels=3)
    shape = _read_stack(keys, kind, 768, 12) | {"patch_size": keys.count("patch_size", KINDS[kind][3])}
    if kind in _SINGLE_TOWER:
        shape["qkv_bias"] = keys.switch("qkv_bias", True)
    if kind == "dinov2":
        shape["mlp"] = int(shape["width"] * keys.number("mlp_ratio", 4))
        if keys.switch("use_swiglu_ffn", False):
            shape.update(gated=True, activation="silu", mlp=_gated_width(shape["mlp"]))
    if kind.startswith("siglip"):
        shape["pooled"] = keys.switch("vision_use_head", True)
    if kind == "siglip2":
        shape["position_side"] = math.isqrt(keys.count("num_patches", 256))
    return shape


def _gated_width(plain: int) -> int:
    return (int(plain * 2 / 3) + 7) // 8 * 8


def _read_text(keys: Keys, kind: str) -> dict[str, Any]:
    if kind.startswith("siglip"):
        sizes = {"vocab_size": keys.count("vocab_size", 32000), "length": keys.count("max_position_embeddings", 64)}
        return _read_stack(keys, kind, 768, 12) | sizes
    end = keys.read("eos_token_id", 49407, int | None)
    return _read_stack(keys, kind, 512, 8) | {
        "vocab_size": keys.count("vocab_size", 49408),
        "length": keys.count("max_position_embeddings", 77),
        "end_token": None if kind == "xclip" or end == _LEGACY_END else end,
    }


def _read_video(outer: Keys, vision: Keys, shape: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "frames": vision.count("num_frames", 8),
        "integration": {
            "layers": vision.depth("mit_num_hidden_layers", 1),
            "width": vision.count("mit_hidden_size", 512),
            "mlp": vision.count("mit_intermediate_size", 2048),
            "heads": vision.count("mit_num_attention_heads", 8),
            "activation": shape["activation"],
            "epsilon": shape["epsilon"],
        },
        "prompt_layers": outer.depth("prompt_layers", 2),
        "prompt_heads": outer.count("prompt_num_attention_heads", 8),
        "prompt_activation": outer.activation("prompt_hidden_act", "quick_gelu"),
    }


def read_classes(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """The fields of a description. transformers saves no labels for two classes that have no names."""
    if not is_classifier(values):
        return {}
    labels = Keys(values, place).read("id2label", {0: "LABEL_0", 1: "LABEL_1"}, dict[int, str])
    if sorted(labels) != list(range(len(labels))):
        raise InputError(f"{place}: id2label does not count from 0 without a gap.", "Correct its config.json.")
    names = [labels[index] for index in range(len(labels))]
    return {
        "num_classes": len(names),
        "class_names": None if names == [f"LABEL_{index}" for index in range(len(names))] else names,
        "multi_label": values.get("problem_type") == "multi_label_classification",
    }


def _activation_name(activation: str) -> str:
    return "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation


def _stack_values(shape: StackShape, prefix: str = "") -> dict[str, Any]:
    sizes = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
    }
    others = {"hidden_act": _activation_name(shape.activation), "layer_norm_eps": shape.epsilon}
    return {prefix + key: size for key, size in sizes.items()} | others


def config_values(config: VitConfig, image_size: int, classes: list[str], multi_label: bool) -> dict[str, Any]:
    """The inverse of `read_architecture` and `read_classes`."""
    shape = config.vision
    vision = _stack_values(shape) | {"patch_size": shape.patch_size, "image_size": image_size, "num_channels": 3}
    values: dict[str, Any] = {
        "model_type": config.kind,
        "architectures": [KINDS[config.kind][0] + ("ForImageClassification" if classes else "Model")],
    }
    if config.kind == "dinov2":
        del vision["intermediate_size"]
        ratio = next((each for each in range(1, 65) if _dinov2_mlp(shape.width * each, shape.gated) == shape.mlp), None)
        vision.update(mlp_ratio=ratio or shape.mlp / shape.width, use_swiglu_ffn=shape.gated, use_mask_token=False)
    if config.is_siglip:
        vision["vision_use_head"] = shape.pooled
    if shape.position_side:
        vision["num_patches"] = shape.position_side**2
    if video := config.video:
        vision.update(_stack_values(video.integration, "mit_"), num_frames=video.frames)
        values.update(prompt_layers=video.prompt_layers, prompt_num_attention_heads=video.prompt_heads)
        values["prompt_hidden_act"] = _activation_name(video.prompt_activation)
    values.update(vision | {"qkv_bias": shape.qkv_bias} if config.kind in _SINGLE_TOWER else {"vision_config": vision})

    if text := config.text:
        sizes = {"vocab_size": text.vocab_size, "max_position_embeddings": text.length}
        values["text_config"] = _stack_values(text) | sizes
        if config.is_siglip:
            values["text_config"]["projection_size"] = config.projection
        else:
            values["text_config"]["eos_token_id"] = _LEGACY_END if text.end_token is None else text.end_token
            values["projection_dim"] = config.projection
    if classes:
        values["id2label"] = {str(index): name for index, name in enumerate(classes)}
        values["label2id"] = {name: index for index, name in enumerate(classes)}
        values["problem_type"] = f"{'multi' if multi_label else 'single'}_label_classification"
    return values


def _dinov2_mlp(plain: int, gated: bool) -> int:
    return _gated_width(plain) if gated else plain
