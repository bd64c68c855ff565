"""Which tensor of a diffusers U-Net holds each of our weights."""

import re

from meshwright.models.imagen.hub_layers import hub_layers
from meshwright.models.imagen.unet import UNet
from meshwright.nn.weights import named
from meshwright.store.model_files import ModelFiles
from meshwright.store.tensor_map import SafetensorsWeights, Tensor

WEIGHTS_STEM = "diffusion_pytorch_model"
PART_NAMES = {
    "first_norm": "norm1",
    "first": "conv1",
    "modulate": "time_emb_proj",
    "second_norm": "norm2",
    "second": "conv2",
    "shortcut": "conv_shortcut",
    "norm": "group_norm",
    "query": "to_q",
    "key": "to_k",
    "value": "to_v",
    "text_key": "add_k_proj",
    "text_value": "add_v_proj",
    "text_norm": "norm_cross",
    "out": "to_out.0",
}
_OUTER = {
    "noise_in": "time_embedding.linear_1",
    "noise_out": "time_embedding.linear_2",
    "small_in": "class_embedding.linear_1",
    "small_out": "class_embedding.linear_2",
    "text_in": "encoder_hid_proj",
    "pool.norm": "add_embedding.norm1",
    "pool.query": "add_embedding.pool.q_proj",
    "pool.key": "add_embedding.pool.k_proj",
    "pool.value": "add_embedding.pool.v_proj",
    "pool.out": "add_embedding.proj",
    "pool.out_norm": "add_embedding.norm2",
    "final_norm": "conv_norm_out",
    "final": "conv_out",
}
_EARLIER_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}  # Before diffusers 0.17.


def layer_names(unet: UNet) -> dict[str, str]:
    """Their name for each of our modules that holds weights."""
    assert unet.config.diffusers
    layers = hub_layers(unet.config.diffusers.unet)
    groups = {f"down.{index}": group for index, group in enumerate(layers.down)}
    groups |= {"middle": layers.middle} | {f"up.{index}": group for index, group in enumerate(layers.up)}
    names = dict(_OUTER)
    for place, group in groups.items():
        for index, name in enumerate(group):
            names[f"{place}.{index}"] = name
            names.update({f"{place}.{index}.{ours}": f"{name}.{theirs}" for ours, theirs in PART_NAMES.items()})
    return names


def hub_tensors(unet: UNet) -> list[Tensor]:
    names = layer_names(unet)
    tensors = []
    for name, spec in named(unet).items():
        layer, _, leaf = name.rpartition(".")
        if name == "classes":
            tensors.append(Tensor("class_embedding.weight", (name,), spec.shape))
        elif name == "pool.position":
            theirs = "add_embedding.pool.positional_embedding"
            tensors.append(Tensor(theirs, (name,), spec.shape, file_shape=(1, *spec.shape)))
        elif len(spec.shape) == 4 or name.endswith("shortcut.weight"):
            *taps, inputs, outputs = spec.shape
            stored = (outputs, inputs, *(taps or (1, 1)))
            tensors.append(Tensor(f"{names[layer]}.{leaf}", (name,), spec.shape, transposed=True, file_shape=stored))
        else:
            tensors.append(Tensor(f"{names[layer]}.{leaf}", (name,), spec.shape, transposed=spec.is_matrix))
    return tensors


def hub_weights(files: ModelFiles, unet: UNet) -> SafetensorsWeights:
    def plain_name(name: str) -> str:
        return re.sub(r"(?<=\.)\w+(?=\.(weight|bias)$)", lambda part: _EARLIER_NAMES.get(part[0], part[0]), name)

    return SafetensorsWeights(files, hub_tensors(unet), order=named(unet), not_weights="", plain_name=plain_name)
