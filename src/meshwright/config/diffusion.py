"""The settings of one stage of an Imagen cascade."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from meshwright.config.classify import Chance
from meshwright.config.fields import ANY_CASE, NUMBER, DataSection, Positive, Section, Share, Texts, split_commas
from meshwright.config.run import ModelOrigin, RunConfig

MAX_STAGES = 8
Stage = Annotated[int, Field(ge=1, le=MAX_STAGES), NUMBER]
Guidance = Annotated[float, Field(ge=0, le=100), NUMBER]
Steps = Annotated[int, Field(ge=1, le=10_000), NUMBER]


class DiffusionSettings(ModelOrigin):
    encoder: str | None = None
    tokenizer: str | None = None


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


class DiffusionSampling(Section):
    """Of a list, each stage takes its own value, or else the last."""

    prompts: Texts | None = None
    sampler: Annotated[Literal["ddim", "ddpm"], ANY_CASE] = "ddim"
    steps: Annotated[list[Steps], BeforeValidator(split_commas), Field(min_length=1)] = [50]
    guidance: Annotated[list[Guidance], BeforeValidator(split_commas), Field(min_length=1)] = [3.0]
    threshold: Annotated[float, Field(ge=0, le=100), NUMBER] = 99.5
    noise_level: Chance = 0.2
    negative: str | None = None


class DiffusionConfig(RunConfig):
    recipe: Annotated[Literal["diffusion"], ANY_CASE] = "diffusion"
    stage: Stage = 1
    model: DiffusionSettings
    data: CaptionedData
    text_dropout: Share = 0.1
    min_snr_gamma: Positive | None = None
    samples: DiffusionSampling = DiffusionSampling()
