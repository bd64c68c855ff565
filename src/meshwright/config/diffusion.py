"""The settings of a diffusion model's run, which trains one stage of a cascade."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.classify import Chance, ImageColumns, ImageData
from meshwright.config.fields import (
    ANY_CASE,
    NUMBER,
    DataSection,
    NonNegative,
    Positive,
    Section,
    Share,
    Texts,
    split_commas,
)
from meshwright.config.run import LoraConfig, ModelOrigin, RunConfig

MAX_STAGES = 8
Stage = Annotated[int, Field(ge=1, le=MAX_STAGES), NUMBER]
Guidance = Annotated[float, Field(ge=0, le=100), NUMBER]
Steps = Annotated[int, Field(ge=1, le=10_000), NUMBER]
ConditionedOn = Literal["captions", "classes", "none"]


def _usual_name(sampler: Any) -> Any:
    name = re.sub(r"[\s_-]", "", str(sampler).lower())
    if re.fullmatch(r"dpm(solver)?(\+\+|pp)?(2m)?", name):
        return "dpm++"
    return "edm" if name in ("heun", "elucidated") else sampler


Sampler = Annotated[Literal["dpm++", "edm", "ddim", "ddpm"], ANY_CASE, BeforeValidator(_usual_name)]


class DiffusionSettings(ModelOrigin):
    encoder: str | None = None
    tokenizer: str | None = None
    conditioning: Annotated[ConditionedOn | None, ANY_CASE] = None


class CaptionColumns(Section):
    image: str | None = None
    caption: str | None = None

    @property
    def label(self) -> str | None:
        """To the image loader, a caption is a label."""
        return self.caption


class CaptionedData(DataSection):
    validation_fraction: Share = 0.025
    columns: CaptionColumns = CaptionColumns()
    max_tokens: Annotated[int, Field(ge=2, le=1024), NUMBER] = 128
    flip: Chance = 0.0

    def as_labelled(self) -> ImageData:
        columns = ImageColumns(image=self.columns.image, label=self.columns.caption)
        return ImageData(**self.model_dump(include=set(DataSection.model_fields)), columns=columns)


class DiffusionSampling(Section):
    """Of a list, each stage takes its own value, or else the last."""

    prompts: Texts | None = None
    sampler: Sampler = "ddim"
    steps: Annotated[list[Steps], BeforeValidator(split_commas), Field(min_length=1)] = [50]
    guidance: Annotated[list[Guidance], BeforeValidator(split_commas), Field(min_length=1)] = [3.0]
    threshold: Annotated[float, Field(ge=0, le=100), NUMBER] = 99.5
    noise_level: Chance = 0.2
    negative: str | None = None
    # For the `edm` sampler: its paper's S_churn, S_tmin, S_tmax and S_noise.
    churn: NonNegative = 0.0
    churn_min: NonNegative = 0.05
    churn_max: Positive = 50.0
    churn_noise: Positive = 1.003
    resample: Annotated[int, Field(ge=1, le=20), NUMBER] = 3  # With a mask, how often each step is taken.


class DiffusionConfig(RunConfig):
    recipe: Annotated[Literal["diffusion"], ANY_CASE] = "diffusion"
    stage: Stage = 1
    model: DiffusionSettings
    data: CaptionedData
    text_dropout: Share = 0.1
    min_snr_gamma: Positive | None = None
    samples: DiffusionSampling = DiffusionSampling()
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _adapts_trained_weights(self) -> Self:
        self.lora.check_has_base(self.model)
        return self
