"""Lays a diffusers U-Net out in our layers, each under the name that it has there."""

import dataclasses
from typing import NamedTuple

from meshwright.models.imagen.blocks import Convolution, GroupNorm, Layer, Residual, Resize, SpatialAttention
from meshwright.models.imagen.hub_config import DiffusersUNet, HubActivation
from meshwright.nn.mlp import Activation

NamedGroup = dict[str, Layer]
_TEXT_GROUPS = 32


class HubLayers(NamedTuple):
    down: list[NamedGroup]
    middle: NamedGroup
    up: list[NamedGroup]


def activation_named(name: HubActivation) -> Activation:
    return "silu" if name == "swish" else name


def outer_activation(config: DiffusersUNet) -> Activation:
    """Of the timestep's layers and the last norm. A `UNet2DModel` keeps `act_fn` for its blocks."""
    return activation_named(config.act_fn) if config.cross_attention_dim else "silu"


def _residual(config: DiffusersUNet, inputs: int, outputs: int, divisor: float, resize: Resize = None) -> Residual:
    def norm(width: int) -> GroupNorm:
        return GroupNorm.blueprint(width, config.norm_num_groups, config.norm_eps, activation_named(config.act_fn))

    block = Residual.blueprint(inputs, outputs, config.time_width, resize, config.resnet_time_scale_shift == "default")
    return dataclasses.replace(block, first_norm=norm(inputs), second_norm=norm(outputs), divisor=divisor)


def _attention(
    config: DiffusersUNet, width: int, block: int, text_width: int | None, to_self: bool, num_groups: int | None
) -> SpatialAttention:
    """Unlike its other lists, diffusers reads `attention_head_dim` by the block's number on the way up too."""
    head_width = config.at_level("attention_head_dim", block) or width
    epsilon = 1e-5 if text_width else config.norm_eps  # The blocks with text do not pass `norm_eps` on.
    has_text_norm = text_width and config.cross_attention_norm
    return dataclasses.replace(
        SpatialAttention.blueprint(width, width, head_width, text_width, to_self, bias=True),
        norm=GroupNorm.blueprint(width, num_groups, epsilon, None) if num_groups else None,
        text_norm=GroupNorm.blueprint(text_width or 0, _TEXT_GROUPS, activation=None) if has_text_norm else None,
    )


def _resizes_in_a_block(kind: str) -> bool:
    """These kinds, from Dhariwal and Nichol's U-Net, are also the ones that `resnet_out_scale_factor` applies to."""
    return kind.startswith(("Resnet", "Simple"))


def _divisor(config: DiffusersUNet, kind: str) -> float:
    return config.resnet_out_scale_factor if _resizes_in_a_block(kind) else 1.0


def _group(config: DiffusersUNet, way: Resize, block: int, index: int, inputs: int) -> NamedGroup:
    kind = (config.down_block_types if way == "down" else config.up_block_types)[block]
    level = block if way == "down" else -1 - block
    width = config.block_out_channels[level]
    prefix = f"{way}_blocks.{block}"
    group: NamedGroup = {f"{prefix}.resnets.{index}": _residual(config, inputs, width, _divisor(config, kind))}
    if "Attn" in kind:
        text_width = config.cross_attention_dim if "Cross" in kind else None
        to_self = not (text_width and config.at_level("only_cross_attention", level))
        attention = _attention(config, width, block, text_width, to_self, config.norm_num_groups)
        group[f"{prefix}.attentions.{index}"] = attention
    return group


def _resizer(config: DiffusersUNet, kind: str, width: int, block: int, resize: Resize) -> NamedGroup:
    name = f"{resize}_blocks.{block}.{resize}samplers.0"
    wanted = config.downsample_type if resize == "down" else config.upsample_type
    if _resizes_in_a_block(kind) or (kind.startswith("Attn") and wanted == "resnet"):
        return {name: _residual(config, width, width, _divisor(config, kind), resize)}
    if resize == "up":
        return {f"{name}.conv": Convolution.blueprint(width, width, "doubled")}
    return {f"{name}.conv": Convolution.blueprint(width, width, "down" if config.downsample_padding else "from_corner")}


def _middle(config: DiffusersUNet) -> NamedGroup:
    if config.mid_block_type is None:
        return {}
    width = config.block_out_channels[-1]
    block = _residual(config, width, width, config.mid_block_scale_factor)
    middle: NamedGroup = {"mid_block.resnets.0": block}
    if config.cross_attention_dim:
        only_text = config.mid_block_only_cross_attention
        to_self = not (config.only_cross_attention is True if only_text is None else only_text)
        attention = _attention(config, width, -1, config.cross_attention_dim, to_self, config.norm_num_groups)
        middle["mid_block.attentions.0"] = attention
    elif config.add_attention:
        usual_groups = config.norm_num_groups if config.resnet_time_scale_shift == "default" else None
        attention = _attention(config, width, -1, None, True, config.attn_norm_num_groups or usual_groups)
        middle["mid_block.attentions.0"] = dataclasses.replace(attention, divisor=config.mid_block_scale_factor)
    return middle | {"mid_block.resnets.1": block}


def hub_layers(config: DiffusersUNet) -> HubLayers:
    widths = config.block_out_channels
    last = len(widths) - 1
    down: list[NamedGroup] = [{"conv_in": Convolution.blueprint(config.in_channels, widths[0])}]
    skips = [widths[0]]
    for level, down_kind in enumerate(config.down_block_types):
        for index in range(config.at_level("layers_per_block", level)):
            down.append(_group(config, "down", level, index, skips[-1]))
            skips.append(widths[level])
        if level < last:
            down.append(_resizer(config, down_kind, widths[level], level, "down"))
            skips.append(widths[level])

    up: list[NamedGroup] = []
    current = widths[last]
    for number, up_kind in enumerate(config.up_block_types):
        level = last - number
        for index in range(config.at_level("layers_per_block", level) + 1):
            up.append(_group(config, "up", number, index, current + skips.pop()))
            current = widths[level]
        if level:
            up[-1] |= _resizer(config, up_kind, current, number, "up")
    return HubLayers(down, _middle(config), up)
