"""The settings of contrastive fine-tuning: of CLIP or SigLIP on captioned images, or of X-CLIP on clips."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from meshwright.config.classify import Chance, Deviation, ImageData, Interpolation, LabelsFrom, Mean, Part, Side
from meshwright.config.contrastive import ClipData
from meshwright.config.diffusion import CaptionedData
from meshwright.config.fields import ANY_CASE, DataSection, Positive, Section, Share
from meshwright.config.run import LoraConfig, RunConfig


class PairSettings(Section):
    path: str
    freeze_backbone: bool = False
    freeze_text: bool = False


class PairColumns(Section):
    image: str | None = None
    caption: str | None = None
    label: str | None = None
    path: str | None = None
    start: str | None = None
    end: str | None = None
    text: str | None = None


class PairData(DataSection):
    validation_fraction: Share = 0.05
    columns: PairColumns = PairColumns()
    labels: LabelsFrom = None
    multi_label: bool | None = None
    subtitles: str | None = None
    clip_seconds: Positive = 5.0
    image_size: Side | None = None
    crop: Part | None = None
    interpolation: Interpolation | None = None
    mean: Mean | None = None
    std: Deviation | None = None

    def _shared(self, section: type[DataSection]) -> dict[str, Any]:
        """The settings that another recipe's data has too."""
        values = self.model_dump(include=set(section.model_fields))
        columns = type(section.model_fields["columns"].default)
        return values | {"columns": self.columns.model_dump(include=set(columns.model_fields))}

    def as_labelled(self) -> ImageData:
        return ImageData(**self._shared(ImageData))

    def as_captioned(self) -> CaptionedData:
        return CaptionedData(**self._shared(CaptionedData))

    def as_clips(self) -> ClipData:
        return ClipData(**self._shared(ClipData))


class PairAugment(Section):
    crop_min: Part = 0.9
    flip: Chance = 0.0


class PairsConfig(RunConfig):
    recipe: Annotated[Literal["pairs"], ANY_CASE] = "pairs"
    model: PairSettings
    data: PairData
    augment: PairAugment = PairAugment()
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _adapts_trained_weights(self) -> Self:
        self.lora.check_for_encoder(self.model)
        return self
