"""The settings of a VATT run: pretraining on video, sound and text, or classifying clips."""

from typing import Annotated, Any, Literal

from pydantic import Field

from meshwright.config.classify import Chance, ClassWeights, LabelsFrom, NumClasses, Part, Side
from meshwright.config.fields import ANY_CASE, NUMBER, DataSection, NonNegative, Positive, Section, Share
from meshwright.config.run import ModelOrigin, RunConfig

Frames = Annotated[int, Field(ge=1, le=1024), NUMBER]
FrameRate = Annotated[float, Field(ge=0.1, le=240), NUMBER]
SampleRate = Annotated[int, Field(ge=1000, le=192_000), NUMBER]
Few = Annotated[int, Field(ge=1, le=256), NUMBER]
ClipTaskName = Annotated[Literal["pretrain", "action", "sound"], ANY_CASE]


class ClipFormat(Section):
    """How a stretch of a recording becomes a model's input."""

    frames: Frames = 32
    frame_rate: FrameRate = 10
    image_size: Side = 224
    sample_rate: SampleRate = 48_000
    words: Few = 16

    @property
    def seconds(self) -> float:
        return self.frames / self.frame_rate

    @property
    def samples(self) -> int:
        return round(self.seconds * self.sample_rate)


class VattSettings(ModelOrigin):
    num_classes: NumClasses | None = None
    drop_tokens: Annotated[float, Field(ge=0, le=0.99), NUMBER] | None = None
    dropout: Share = 0.1
    freeze_backbone: bool = False
    video_from: str | None = None
    text_from: str | None = None
    video_lr_scale: Positive | None = None

    def model_post_init(self, _: Any) -> None:
        if self.path and (self.video_from or self.text_from):
            raise ValueError("has a path, whose towers cannot be replaced; give it an architecture's name instead")
        if self.freeze_backbone and not self.path:
            raise ValueError("freezes weights that are still random; give it a path to trained ones")


class ClipColumns(Section):
    path: str | None = None
    start: str | None = None
    end: str | None = None
    text: str | None = None
    label: str | None = None


class ClipData(DataSection):
    validation_fraction: Share = 0.05
    columns: ClipColumns = ClipColumns()
    labels: LabelsFrom = None
    multi_label: bool | None = None
    cache: bool | None = None
    subtitles: str | None = None
    narrations: Few = 5
    views: Few = 4
    frames: Frames | None = None
    frame_rate: FrameRate | None = None
    image_size: Side | None = None
    sample_rate: SampleRate | None = None
    words: Few | None = None


class ClipAugment(Section):
    crop_min: Part = 0.08
    aspect: Annotated[float, Field(ge=1, le=4), NUMBER] = 2.0
    flip: Chance = 0.5
    brightness: Chance = 32 / 255
    saturation: Chance = 0.4
    contrast: Chance = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5), NUMBER] = 0.2
    noise: Chance = 0.01


class ContrastiveConfig(RunConfig):
    recipe: Annotated[Literal["contrastive"], ANY_CASE] = "contrastive"
    task: ClipTaskName | None = None
    model: VattSettings
    data: ClipData
    augment: ClipAugment = ClipAugment()
    loss: Annotated[Literal["asymmetric_nce", "symmetric_nce"], ANY_CASE] = "asymmetric_nce"
    temperature: Positive = 0.07
    text_weight: NonNegative = 1.0
    label_smoothing: Share = 0.1
    class_weights: ClassWeights = None
