"""The shapes of VATT (Akbari et al. 2021)."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.classify import Deviation, Mean
from meshwright.config.fields import NUMBER, Section, split_commas
from meshwright.models.t5.model import T5Config
from meshwright.models.vit.config import VitConfig

Size = Annotated[int, Field(ge=1, le=2**16), NUMBER]

SIZES = {
    "small": {"layers": 6, "width": 512, "mlp": 2048, "heads": 8},
    "base": {"layers": 12, "width": 768, "mlp": 3072, "heads": 12},
    "medium": {"layers": 12, "width": 1024, "mlp": 4096, "heads": 16},
    "large": {"layers": 24, "width": 1024, "mlp": 4096, "heads": 16},
}


class BackboneShape(Section):
    layers: Annotated[int, Field(ge=1, le=256), NUMBER]
    width: Size
    mlp: Size
    heads: Size

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() not in SIZES:
            raise ValueError(f"should be one of {', '.join(SIZES)}, or a section with layers, width, mlp and heads")
        return SIZES[value.strip().lower()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"has a width of {self.width}, which {self.heads} heads do not divide")
        return self


class HeadStart(Section):
    """The pretrained encoders that take the place of towers."""

    video: VitConfig | None = None
    mean: Mean = [0.5] * 3  # This and the next are the image model's normalisation.
    std: Deviation = [0.5] * 3
    text: VitConfig | None = None
    t5: T5Config | None = None
    aligned: bool = False  # Whether both are from one model, whose own space then serves video and text.

    @property
    def has_text(self) -> bool:
        return bool(self.text or self.t5)


class VattConfig(Section):
    """With `shared`, the video's backbone serves sound and text too."""

    video: BackboneShape
    audio: BackboneShape
    text: BackboneShape
    shared: bool = False
    video_patch: Annotated[tuple[Size, Size], BeforeValidator(split_commas)] = (4, 16)  # Frames, and pixels a side.
    audio_patch: Size = 128
    vocab_size: Annotated[int, Field(ge=3, le=2**20), NUMBER] = 65_536
    word_width: Size = 300
    video_audio_width: Size = 512
    video_text_width: Size = 256
    exact_gelu: bool = False  # As the original's checkpoints were trained.
    head_start: HeadStart = HeadStart()


def _setting(video: str, audio: str, text: str, **others: Any) -> dict[str, Any]:
    return {"video": SIZES[video], "audio": SIZES[audio], "text": SIZES[text], **others}


ARCHITECTURES: dict[str, dict[str, Any]] = {
    "vatt-tiny": {
        "video": {"layers": 3, "width": 96, "mlp": 192, "heads": 6},
        "audio": {"layers": 3, "width": 96, "mlp": 192, "heads": 6},
        "text": {"layers": 2, "width": 64, "mlp": 128, "heads": 4},
        "video_patch": (4, 8),
        "audio_patch": 256,
        "vocab_size": 8192,
        "word_width": 64,
        "video_audio_width": 128,
        "video_text_width": 64,
    },
    "vatt-small": _setting("small", "small", "small"),
    "vatt-base": _setting("base", "base", "small"),
    "vatt-medium": _setting("medium", "base", "small"),
    "vatt-large": _setting("large", "base", "small"),
    "vatt-shared": _setting("medium", "medium", "medium", shared=True),
}
TINY_CLIP = {"frames": 8, "frame_rate": 6.25, "image_size": 32, "sample_rate": 8000, "words": 8}
