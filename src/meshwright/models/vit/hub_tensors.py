"""Which of transformers' tensors holds which weight of a vision transformer."""

import re
from collections import defaultdict

from meshwright.models.vit.model import Vit
from meshwright.nn.weights import Weight, named
from meshwright.store.model_files import ModelFiles
from meshwright.store.tensor_map import SafetensorsWeights, Tensor

# Each table maps a pattern for one of our layers or weights to theirs. `#` is a block's number.
_SELF_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    **{ours: f"self_attn.{theirs}" for ours, theirs in _SELF_ATTENTION.items()},
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_VIT_ATTENTION = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_VIT_BLOCK = {
    "attention_norm": "layernorm_before",
    **_VIT_ATTENTION,
    "out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_DINOV2_BLOCK = {
    **_VIT_BLOCK,
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "attention_gain": "layer_scale1.lambda1",
    "mlp_gain": "layer_scale2.lambda1",
}
_GATED = {"gate": "mlp.weights_in", "up": "mlp.weights_in", "down": "mlp.weights_out"}
_CROSS_FRAME_BLOCK = {
    "message": "message_fc",
    "message_norm": "message_ln",
    **{f"exchange.{ours}": f"message_attn.{theirs}" for ours, theirs in _SELF_ATTENTION.items()},
    **{f"within.{ours}": theirs for ours, theirs in _CLIP_BLOCK.items()},
}
_PROMPT_LAYER = {
    "norm": "norm1",
    **{f"attention.{ours}": f"cross_attn.{theirs}" for ours, theirs in (_SELF_ATTENTION | {"out": "proj"}).items()},
    "mlp.norm": "norm3",
    "mlp.up": "mlp.0",
    "mlp.down": "mlp.3",
}
_POOL = {
    "probe": "probe",
    **{
        f"attention.{name}.{leaf}": f"attention.in_proj_{leaf}"
        for name in _VIT_ATTENTION
        for leaf in ("weight", "bias")
    },
    "attention.out": "attention.out_proj",
    "mlp.norm": "layernorm",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}
# Buffers, and parts that only other heads use: ViT's pooler, DINOv2's mask token, and in a classifier SigLIP's pooling.
_NOT_WEIGHTS = r".*\.position_ids|pooler\..*|embeddings\.mask_token|vision_model\.head\..*"


def _within(ours: str, theirs: str, table: dict[str, str]) -> dict[str, str]:
    return {f"{ours}.{inner}": f"{theirs}.{name}" for inner, name in table.items()}


def _single_tower_names(model: Vit) -> dict[str, str]:
    config = model.config
    block = _VIT_BLOCK if config.kind == "vit" else _DINOV2_BLOCK | (_GATED if config.vision.gated else {})
    names = {
        "vision.tokeniser": "embeddings.patch_embeddings.projection",
        "vision.leading": "embeddings.cls_token",
        "vision.positions": "embeddings.position_embeddings",
        **_within("vision.blocks.#", "encoder.layer.#", block),
        "vision.norm": "layernorm",
    }
    return {ours: f"{config.kind}.{theirs}" if model.head else theirs for ours, theirs in names.items()}


def _two_tower_names(model: Vit) -> dict[str, str]:
    config = model.config
    return {
        "vision.tokeniser": "vision_model.embeddings.patch_embedding",
        "vision.leading": "vision_model.embeddings.class_embedding",
        "vision.positions": "vision_model.embeddings.position_embedding.weight",
        "vision.first_norm": "vision_model.pre_layernorm" if config.video else "vision_model.pre_layrnorm",
        **_within("vision.blocks.#", "vision_model.encoder.layers.#", _CLIP_BLOCK | _CROSS_FRAME_BLOCK),
        "vision.norm": "vision_model.post_layernorm",
        **_within("vision.pool", "vision_model.head", _POOL),
        "vision.projection": "visual_projection",
        "text.words": "text_model.embeddings.token_embedding.weight",
        "text.positions": "text_model.embeddings.position_embedding.weight",
        **_within("text.blocks.#", "text_model.encoder.layers.#", _CLIP_BLOCK),
        "text.norm": "text_model.final_layer_norm",
        "text.projection": "text_model.head" if config.is_siglip else "text_projection",
        "video.positions": "mit.position_embedding",
        **_within("video.integration.#", "mit.encoder.layers.#", _CLIP_BLOCK),
        "video.patch_norm": "prompts_visual_layernorm",
        "video.patch_projection.weight": "prompts_visual_projection",
        "video.context_norm": "prompts_generator.layernorm",
        **_within("video.prompt_layers.#", "prompts_generator.decoder.#", _PROMPT_LAYER),
        "video.prompt_gain": "prompts_generator.alpha",
        "logit_scale": "logit_scale",
        "logit_bias": "logit_bias",
    }


def _their_name(name: str, names: dict[str, str]) -> str:
    number = re.search(r"\d+", name)
    pattern = re.sub(r"\d+", "#", name)
    layer, _, leaf = pattern.rpartition(".")
    theirs = names[pattern] if pattern in names else f"{names[layer]}.{leaf}"
    return theirs.replace("#", number[0] if number else "")


def _file_shape(name: str, spec: Weight, model: Vit) -> tuple[int, ...] | None:
    config = model.config
    patch = config.vision.patch_size
    is_single = config.kind in ("vit", "dinov2")
    if name == "vision.tokeniser.weight" and config.kind != "siglip2":
        return (config.vision.width, 3, patch, patch)
    if name == "logit_scale" and config.is_clip:
        return ()
    if name in ("vision.pool.probe", "video.positions") or (
        is_single and name in ("vision.leading", "vision.positions")
    ):
        return (1, 1, *spec.shape)[-3:]
    return None


def hub_tensors(model: Vit) -> list[Tensor]:
    weights = named(model)
    is_single = model.config.kind in ("vit", "dinov2")
    names = (_single_tower_names if is_single else _two_tower_names)(model) | {"head": "classifier"}
    parts = defaultdict(list)
    for name in weights:
        parts[_their_name(name, names)].append(name)
    tensors = []
    for theirs, ours in parts.items():
        spec = weights[ours[0]]
        transposed = spec.is_projection and ours != ["video.patch_projection.weight"]
        tensors.append(
            Tensor(theirs, tuple(ours), spec.shape, transposed, file_shape=_file_shape(ours[0], spec, model))
        )
    return tensors


def hub_weights(files: ModelFiles, model: Vit) -> SafetensorsWeights:
    def plain_name(name: str) -> str:
        return re.sub(r"^(vit|dinov2)\.", "", name)

    tensors = hub_tensors(model)
    return SafetensorsWeights(files, tensors, order=named(model), not_weights=_NOT_WEIGHTS, plain_name=plain_name)
