"""What a CoAtNet is made of, and the named ones."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.fields import Section, split_commas

_Width = Annotated[int, Field(ge=4, le=2**15)]
_LISTED = BeforeValidator(split_commas)


class BlockShape(NamedTuple):
    is_attention: bool
    inputs: int
    outputs: int
    stride: int
    side: int  # Of its output.


class CoAtNetConfig(Section):
    """By default as in Dai et al. 2021. The stem halves the side, and each stage's first block has the stride."""

    stem: Annotated[tuple[_Width, _Width], _LISTED]
    widths: Annotated[tuple[_Width, ...], _LISTED]
    depths: Annotated[tuple[Annotated[int, Field(ge=1, le=256)], ...], _LISTED]
    kinds: Annotated[str, Field(pattern="^[CT]{1,8}$")] = "CCTT"  # MBConv or transformer.
    strides: Annotated[tuple[Annotated[int, Field(ge=1, le=2)], ...], _LISTED] = (2, 2, 2, 2)
    head_width: _Width = 32
    stride_in: Literal["1x1", "depthwise", "pool"] = "1x1"
    pool: Literal["max", "average"] = "max"
    widen_first: bool = True  # Whether a block's inner widths follow its output, or its input.
    activation: Literal["gelu", "silu"] = "gelu"  # Of the stem and MBConv.
    pre_activation: bool = False
    excite_early: bool = False  # Before the depthwise's norm.
    excite_activation: Literal["silu", "relu"] = "silu"
    convolution_bias: bool = True  # On MBConv's shortcut and last layer.
    attention_shortcut_bias: bool = True
    hidden_head: bool = True  # Pool, norm, linear, tanh; or else norm, pool.
    layer_scale: bool = False  # Of the transformer blocks' branches.
    offset_mlp: _Width | None = None  # The width of an MLP that gives each offset's bias, in the place of a table.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({len(self.kinds), len(self.widths), len(self.depths), len(self.strides)}) > 1:
            raise ValueError("needs as many kinds, widths, depths and strides as it has stages")
        for block in self.blocks(self.reduction):
            width = block.outputs if self.widen_first else block.inputs
            if block.is_attention and width % self.head_width:
                raise ValueError(f"cannot divide a width of {width} into heads of {self.head_width}")
        return self

    @property
    def reduction(self) -> int:
        return 2 * math.prod(self.strides)

    def blocks(self, image_size: int) -> Iterator[BlockShape]:
        side = image_size // 2
        widths = itertools.pairwise((self.stem[1], *self.widths))
        for kind, (before, width), depth, stride in zip(self.kinds, widths, self.depths, self.strides, strict=True):
            side //= stride
            yield BlockShape(kind == "T", before, width, stride, side)
            yield from [BlockShape(kind == "T", width, width, 1, side)] * (depth - 1)


_MIXED = {"kinds": "CCCTT", "strides": (2, 2, 2, 1, 2), "depths": (2, 4, 8, 42, 2), "head_width": 128}
_PAPER: list[dict[str, object]] = [
    {"stem": (64, 64), "widths": (96, 192, 384, 768), "depths": (2, 3, 5, 2)},
    {"stem": (64, 64), "widths": (96, 192, 384, 768), "depths": (2, 6, 14, 2)},
    {"stem": (128, 128), "widths": (128, 256, 512, 1024), "depths": (2, 6, 14, 2)},
    {"stem": (192, 192), "widths": (192, 384, 768, 1536), "depths": (2, 6, 14, 2)},
    {"stem": (192, 192), "widths": (192, 384, 768, 1536), "depths": (2, 12, 28, 2)},
    {"stem": (192, 192), "widths": (256, 512, 1280, 2048), "depths": (2, 12, 28, 2), "head_width": 64},
    {"stem": (192, 192), "widths": (192, 384, 768, 1536, 2048), **_MIXED},
    {"stem": (192, 192), "widths": (256, 512, 1024, 2048, 3072), **_MIXED},
]
_TIMM = {"pool": "average", "stride_in": "depthwise"}
_RW = {**_TIMM, "stem": (32, 64), "widen_first": False, "activation": "silu", "hidden_head": False}
_RW_SMALL = {**_RW, "widths": (64, 128, 256, 512)}
_RW_LARGE = {**_RW, "widths": (96, 192, 384, 768), "pre_activation": True, "convolution_bias": False}
_RW_SCALED = {**_RW_LARGE, "depths": (2, 6, 14, 2), "layer_scale": True}
_RMLP_2 = {**_RW_SCALED, "stem": (64, 128), "widths": (128, 256, 512, 1024), "offset_mlp": 512}
_RW_EARLY = {**_RW_LARGE, "excite_early": True, "excite_activation": "relu", "attention_shortcut_bias": False}

# Names with underscores are timm's, and mean what they mean there.
ARCHITECTURES: dict[str, dict[str, object]] = {
    **{f"coatnet-{size}": values for size, values in enumerate(_PAPER)},
    "coatnet-tiny": {
        "stem": (24, 24),
        "widths": (32, 64, 96),
        "depths": (1, 2, 2),
        "kinds": "CCT",
        "strides": (1, 2, 2),
        "stride_in": "pool",
        "activation": "silu",
        "widen_first": False,
        "hidden_head": False,
    },
    **{f"coatnet_{size}_224": {**values, **_TIMM, "head_width": 32} for size, values in enumerate(_PAPER[:6])},
    "coatnet_pico_rw_224": {**_RW_SMALL, "depths": (2, 3, 5, 2)},
    "coatnet_nano_rw_224": {**_RW_SMALL, "depths": (3, 4, 6, 3), "stride_in": "pool"},
    "coatnet_0_rw_224": {**_RW_EARLY, "depths": (2, 3, 7, 2), "stride_in": "pool"},
    "coatnet_1_rw_224": {**_RW_EARLY, "depths": (2, 6, 14, 2)},
    "coatnet_2_rw_224": {**_RW_LARGE, "stem": (64, 128), "widths": (128, 256, 512, 1024), "depths": (2, 6, 14, 2)},
    "coatnet_3_rw_224": {**_RW_SCALED, "stem": (96, 192), "widths": (192, 384, 768, 1536)},
    "coatnet_rmlp_nano_rw_224": {**_RW_SMALL, "depths": (3, 4, 6, 3), "offset_mlp": 384},
    "coatnet_rmlp_1_rw2_224": {**_RW_LARGE, "depths": (2, 6, 14, 2), "excite_activation": "relu", "offset_mlp": 512},
    "coatnet_rmlp_2_rw_224": _RMLP_2,
    "coatnet_rmlp_2_rw_384": _RMLP_2,
}
