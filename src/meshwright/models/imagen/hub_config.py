"""The configs of diffusers' pixel-space U-Nets and schedulers, under its own keys and with its defaults."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.classify import Side
from meshwright.config.fields import Positive, Section, Share, Whole
from meshwright.config.load import validated
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.models.hub_keys import Keys

Width = Annotated[int, Field(ge=1, le=2**15)]
Depth = Annotated[int, Field(ge=1, le=64)]
HubActivation = Literal["silu", "swish", "gelu", "relu"]
DownBlock = Literal["DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"]
UpBlock = Literal["UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D"]
PIXELS_ONLY = "Meshwright reads diffusion models that work on pixels: DDPM's, and DeepFloyd IF's stages I and II."

_UNET_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "UNet2DModel": {
        "down_block_types": ("DownBlock2D", *["AttnDownBlock2D"] * 3),
        "up_block_types": (*["AttnUpBlock2D"] * 3, "UpBlock2D"),
        "block_out_channels": (224, 448, 672, 896),
        "mid_block_type": "UNetMidBlock2D",
    },
    "UNet2DConditionModel": {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 1280},
}
# Each has only this value implemented.
_UNET_FIXED = {
    "time_embedding_type": "positional",
    "timestep_post_act": None,
    "time_cond_proj_dim": None,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "class_embeddings_concat": False,
    "num_attention_heads": None,
    "encoder_hid_dim_type": "text_proj",
    "attention_type": "default",
}
# These belong to kinds of block or embedding that are refused, or change only the rounding.
_UNET_IDLE = (
    *("transformer_layers_per_block", "reverse_transformer_layers_per_block", "dual_cross_attention"),
    *("use_linear_projection", "upcast_attention", "addition_time_embed_dim", "num_train_timesteps"),
    "projection_class_embeddings_input_dim",
)
_SCHEDULER_FIXED = {
    "algorithm_type": "dpmsolver++",
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "use_flow_sigmas": False,
    "use_dynamic_shifting": False,
}
_SCHEDULER_IDLE = ("flow_shift", "time_shift_type", "tensor_format", "timestep_values")
SAMPLERS = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim", "DPMSolverMultistepScheduler": "dpm++"}


class DiffusersUNet(Section):
    """A `UNet2DModel` or, if it has a `cross_attention_dim`, a `UNet2DConditionModel`."""

    sample_size: Side
    in_channels: Width = 3
    out_channels: Width = 3
    center_input_sample: bool = False
    block_out_channels: Annotated[tuple[Width, ...], Field(min_length=1, max_length=10)]
    layers_per_block: Depth | tuple[Depth, ...] = 2
    down_block_types: tuple[DownBlock, ...]
    mid_block_type: Literal["UNetMidBlock2D", "UNetMidBlock2DSimpleCrossAttn"] | None
    up_block_types: tuple[UpBlock, ...]
    downsample_type: Literal["conv", "resnet"] = "conv"
    upsample_type: Literal["conv", "resnet"] = "conv"
    downsample_padding: Literal[0, 1] = 1

    act_fn: HubActivation = "silu"
    norm_num_groups: Width = 32
    norm_eps: Positive = 1e-5
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    resnet_skip_time_act: bool = False
    resnet_out_scale_factor: Positive = 1.0
    mid_block_scale_factor: Positive = 1.0

    attention_head_dim: Width | tuple[Width, ...] | None = 8
    attn_norm_num_groups: Width | None = None
    add_attention: bool = True
    cross_attention_dim: Width | None = None
    cross_attention_norm: Literal["group_norm"] | None = None
    only_cross_attention: bool | tuple[bool, ...] = False
    mid_block_only_cross_attention: bool | None = None

    flip_sin_to_cos: bool = True
    freq_shift: Literal[0, 1] = 0
    time_embedding_dim: Width | None = None
    time_embedding_act_fn: HubActivation | None = None
    class_embed_type: Literal["timestep"] | None = None
    encoder_hid_dim: Width | None = None
    addition_embed_type: Literal["text"] | None = None
    addition_embed_type_num_heads: Width = 64

    @property
    def enlarges(self) -> bool:
        return self.class_embed_type == "timestep"

    @property
    def channels(self) -> int:
        return self.in_channels // 2 if self.enlarges else self.in_channels

    @property
    def text_width(self) -> int:
        return self.encoder_hid_dim or self.cross_attention_dim or 0

    @property
    def time_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]

    def at_level(self, key: str, level: int) -> Any:
        """Of a key that has one value, or one for each level."""
        value = getattr(self, key)
        return value[level] if isinstance(value, tuple) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        widths = self.block_out_channels
        if any(len(value) != len(widths) for _, value in self if isinstance(value, tuple)):
            raise ValueError("has lists whose lengths differ from that of block_out_channels")
        if widths[0] % 2 or any(width % self.norm_num_groups for width in widths):
            raise ValueError("has block_out_channels that are odd, or that norm_num_groups does not divide")
        kinds = [*self.down_block_types, *self.up_block_types, self.mid_block_type or ""]
        if any("Cross" in kind for kind in kinds) and not self.cross_attention_dim:
            raise ValueError("has cross-attention, which a UNet2DModel cannot have")
        if self.cross_attention_dim and self.mid_block_type == "UNetMidBlock2D":
            raise ValueError("has a UNetMidBlock2D, which is supported only in a UNet2DModel")
        if self.resnet_skip_time_act and any(kind.startswith(("Down", "Up", "Attn")) for kind in kinds):
            raise ValueError("has resnet_skip_time_act beside blocks that ignore it, which is not supported")
        return self


class Scheduler(Section):
    """What `DDPMScheduler`, `DDIMScheduler` and `DPMSolverMultistepScheduler` read. Each ignores the others' keys."""

    num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] = 1000
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"] = "linear"
    beta_start: Annotated[Share, Field(gt=0)] = 1e-4
    beta_end: Annotated[Share, Field(gt=0)] = 0.02
    trained_betas: tuple[Annotated[Share, Field(gt=0)], ...] | None = None
    rescale_betas_zero_snr: bool = False
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"

    timestep_spacing: Literal["leading", "linspace", "trailing"] | None = None  # By default, as the sampler has it.
    steps_offset: Whole = 0
    clip_sample: bool = True
    clip_sample_range: Positive = 1.0
    thresholding: bool = False
    dynamic_thresholding_ratio: Annotated[float, Field(gt=0, le=1)] = 0.995
    sample_max_value: Annotated[float, Field(ge=1)] = 1.0

    variance_type: (
        Literal["fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", "learned", "learned_range"] | None
    ) = "fixed_small"
    set_alpha_to_one: bool = True
    solver_order: Literal[1, 2] = 2
    solver_type: Literal["midpoint", "heun"] = "midpoint"
    lower_order_final: bool = True
    euler_at_final: bool = False
    use_karras_sigmas: bool = False
    final_sigmas_type: Literal["zero", "sigma_min"] = "zero"
    lambda_min_clipped: float | None = None

    @property
    def has_large_variance(self) -> bool:
        return self.variance_type in ("fixed_large", "fixed_large_log")

    @property
    def learns_variance(self) -> bool:
        return self.variance_type in ("learned", "learned_range")

    @model_validator(mode="after")
    def _one_beta_a_step(self) -> Self:
        if self.trained_betas is not None and len(self.trained_betas) != self.num_train_timesteps:
            raise ValueError("should have as many trained_betas as num_train_timesteps")
        return self


def latent_refusal(place: str, evidence: str) -> InputError:
    return InputError(f"{place} is a latent-diffusion model: {evidence}.", PIXELS_ONLY)


def read_unet(values: Mapping[str, Any], place: str, account: Account) -> DiffusersUNet:
    kind = str(values.get("_class_name"))
    if kind not in _UNET_DEFAULTS:
        raise InputError(f"{place} is a {kind}, not a U-Net of images.", PIXELS_ONLY)
    values = {**_UNET_DEFAULTS[kind], **values}
    if values.get("in_channels", 3) not in (1, 3, 6):
        raise latent_refusal(place, f"its U-Net takes {values['in_channels']} channels, and not an image's")
    if isinstance(size := values.get("sample_size"), list):
        if size[1:] != size[:1]:
            raise InputError(f"{place} makes images of the shape {size}.", "Meshwright reads models of square ones.")
        values["sample_size"] = size[0]
    if values.get("dropout"):
        account.guess(f"its dropout of {values['dropout']} is not applied in training")
    idle = (*_UNET_IDLE, "dropout", "num_class_embeds")
    unet = validated(DiffusersUNet, _known(values, DiffusersUNet, _UNET_FIXED, idle, place, account), place)
    if unet.channels not in (1, 3) or unet.out_channels not in (unet.channels, 2 * unet.channels):
        channels = f"takes {unet.in_channels} channels and gives {unet.out_channels}"
        raise InputError(f"{place} has a U-Net that {channels}.", PIXELS_ONLY)
    return unet


def read_scheduler(values: Mapping[str, Any], place: str, account: Account) -> Scheduler:
    kind = str(values.get("_class_name"))
    if kind not in SAMPLERS and "beta_schedule" not in values:
        raise InputError(f"{place} is a {kind}, which has no schedule of betas.", PIXELS_ONLY)
    if kind not in SAMPLERS:
        account.guess(f"its {kind} gives the noise schedule, but is not among the samplers")
    values = dict(values)
    if values.get("lambda_min_clipped") == -math.inf:
        del values["lambda_min_clipped"]
    if values.pop("predict_epsilon", True) is False:  # From before `prediction_type`.
        values["prediction_type"] = "sample"
    return validated(Scheduler, _known(values, Scheduler, _SCHEDULER_FIXED, _SCHEDULER_IDLE, place, account), place)


def _known(
    values: Mapping[str, Any],
    section: type[Section],
    fixed: Mapping[str, Any],
    idle: tuple[str, ...],
    place: str,
    account: Account,
) -> dict[str, Any]:
    """The section's own keys. Of the others, those that would change the result are refused, and the rest named."""
    Keys(values, place).require(**fixed)
    unknown = [key for key in values if key not in (*section.model_fields, *fixed, *idle) and not key.startswith("_")]
    account.tally("has", "config key", "that Meshwright does not read", unknown, len(unknown))
    return {key: value for key, value in values.items() if key in section.model_fields}
