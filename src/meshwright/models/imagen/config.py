"""The shapes of Imagen's U-Nets (Saharia et al. 2022), and what each stage of a cascade does."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.classify import Side
from meshwright.config.fields import ANY_CASE, NUMBER, Positive, Section, split_commas
from meshwright.models.imagen.hub_config import DiffusersUNet, Scheduler

Size = Annotated[int, Field(ge=1, le=2**15), NUMBER]
Schedule = Annotated[Literal["cosine", "linear", "edm"], ANY_CASE]
Attention = Annotated[Literal["none", "text", "both"], ANY_CASE]
_EACH_LEVEL = (BeforeValidator(split_commas), Field(min_length=1, max_length=10))
_LATER_FIELDS = ("channels", "num_classes", "self_conditioning", "edm", "diffusers")


class Elucidated(Section):
    """The constants of Karras et al. 2022. A sigma is the noise's deviation beside an image that is not scaled."""

    sigma_data: Positive = 0.5
    sigma_min: Positive = 0.002
    sigma_max: Positive = 80.0
    rho: Positive = 7.0
    log_sigma_mean: float = -1.2
    log_sigma_std: Positive = 1.2

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sigma_min >= self.sigma_max:
            raise ValueError("should have a sigma_min below its sigma_max")
        return self


class FromDiffusers(Section):
    unet: DiffusersUNet
    scheduler: Scheduler
    small_scheduler: Scheduler | None = None  # Noises the image that is enlarged.


class UNetConfig(Section):
    """A stage that has a `small_size` enlarges images of that size, and trains on crops if it has a `crop_size`.

    At each level, images attend to the `text` alone, or to `both` themselves and the text. The `edm` schedule has a
    prediction of its own. A model from `diffusers` takes its layers and its schedule from that section.
    """

    image_size: Side
    small_size: Side | None = None
    crop_size: Side | None = None
    schedule: Schedule = "cosine"
    prediction: Annotated[Literal["noise", "v", "image"], ANY_CASE] = "noise"
    efficient: bool = False
    widths: Annotated[tuple[Size, ...], *_EACH_LEVEL]
    blocks: Annotated[tuple[Annotated[int, Field(ge=1, le=64), NUMBER], ...], *_EACH_LEVEL]
    attention: Annotated[tuple[Attention, ...], *_EACH_LEVEL]
    head_width: Size = 64
    condition_width: Size
    channels: Annotated[Literal[1, 3], NUMBER] = 3
    num_classes: Annotated[int, Field(ge=0, le=2**20)] = 0  # With the one that stands for no class, if it has that.
    self_conditioning: bool = False
    edm: Elucidated = Elucidated()
    diffusers: FromDiffusers | None = None

    def identity(self) -> str:
        """Stored runs hold a hash of this, from before there were the later fields."""
        unused = {name for name in _LATER_FIELDS if getattr(self, name) == UNetConfig.model_fields[name].default}
        return self.model_dump_json(exclude=unused)

    @property
    def trained_size(self) -> int:
        return self.crop_size or self.image_size

    @property
    def factor(self) -> int:
        return self.image_size // (self.small_size or self.image_size)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.widths) == len(self.blocks) == len(self.attention):
            raise ValueError("should give as many blocks and kinds of attention as widths")
        unit = 2 ** (len(self.widths) - (not self.efficient))
        if self.image_size % unit or self.trained_size % unit:
            raise ValueError(f"has {len(self.widths)} levels, so its sizes should be multiples of {unit}")
        if self.small_size and (self.image_size % self.small_size or self.trained_size % self.factor):
            raise ValueError("should enlarge by a whole factor, which also divides crop_size")
        if self.crop_size and not (self.small_size and self.crop_size <= self.image_size):
            raise ValueError("has a crop_size, which needs a small_size and must fit in image_size")
        for width, kind in zip(self.widths, self.attention, strict=True):
            if (kind != "none" or width == self.widths[-1]) and width % self.head_width:
                raise ValueError(f"has a width of {width}, which is no multiple of head_width, {self.head_width}")
        return self


_UPSAMPLER = {
    "efficient": True,
    "widths": (128, 256, 512, 1024),
    "blocks": (2, 4, 8, 8),
    "head_width": 256,
    "condition_width": 1024,
}
_TINY = {"prediction": "v", "head_width": 32, "condition_width": 128}
_TO_256 = {"efficient": True, "prediction": "v", "image_size": 256, "small_size": 64}
CASCADES: dict[str, list[dict[str, Any]]] = {
    "imagen": [
        {
            "image_size": 64,
            "widths": (512, 1024, 1536, 2048),
            "blocks": (3, 3, 3, 3),
            "attention": ("none", "both", "both", "both"),
            "condition_width": 2048,
        },
        {**_UPSAMPLER, "image_size": 256, "small_size": 64, "attention": ("none", "none", "none", "both")},
        {
            **_UPSAMPLER,
            "image_size": 1024,
            "small_size": 256,
            "crop_size": 256,
            "schedule": "linear",
            "attention": ("none", "none", "none", "text"),
        },
    ],
    "imagen-300m": [
        {
            "image_size": 64,
            "prediction": "v",
            "widths": (192, 384, 576, 768),
            "blocks": (3, 3, 3, 3),
            "attention": ("none", "both", "both", "both"),
            "condition_width": 768,
        },
        {
            **_TO_256,
            "widths": (128, 256, 512, 768),
            "blocks": (2, 4, 8, 8),
            "attention": ("none", "none", "none", "both"),
            "condition_width": 768,
        },
    ],
    "imagen-30m": [
        {
            "image_size": 64,
            "prediction": "v",
            "widths": (64, 128, 192, 256),
            "blocks": (2, 2, 2, 2),
            "attention": ("none", "none", "both", "both"),
            "condition_width": 384,
        },
        {
            **_TO_256,
            "widths": (64, 128, 192, 256),
            "blocks": (2, 2, 4, 6),
            "attention": ("none", "none", "none", "both"),
            "condition_width": 384,
        },
    ],
    "imagen-tiny": [
        {**_TINY, "image_size": 16, "widths": (24, 48, 64), "blocks": (1, 1, 1), "attention": ("none", "none", "both")},
        {
            **_TINY,
            "image_size": 32,
            "small_size": 16,
            "efficient": True,
            "widths": (48, 64),
            "blocks": (1, 1),
            "attention": ("none", "text"),
        },
    ],
}


class UsualEncoder(NamedTuple):
    """With its sizes, so that `plan` downloads nothing."""

    name: str
    width: int
    num_parameters: int


# Flan's XXL has the shape of the paper's encoder, and safetensors.
ENCODERS = {
    "imagen": UsualEncoder("google/flan-t5-xxl", 4096, 4_762_310_656),
    "imagen-300m": UsualEncoder("google/flan-t5-large", 1024, 341_231_104),
    "imagen-30m": UsualEncoder("google/flan-t5-base", 768, 109_628_544),
    "imagen-tiny": UsualEncoder("google-t5/t5-small", 512, 35_330_816),
}
