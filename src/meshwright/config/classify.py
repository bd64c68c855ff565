"""The settings of an image classifier's run."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from meshwright.config.fields import ANY_CASE, NUMBER, DataSection, NonNegative, Positive, Section, Share, split_commas
from meshwright.config.run import LoraConfig, ModelOrigin, RunConfig


def _per_channel(values: list[float]) -> list[float]:
    if len(values) not in (1, 3) or not all(0 <= each <= 1 for each in values):
        raise ValueError("should be one or three numbers from 0 to 1, as pixels are divided by 255 first")
    return values * (3 // len(values))


def _above_zero(values: list[float]) -> list[float]:
    if not all(values):
        raise ValueError("should be above 0")
    return values


def _balanced_or_by_name(value: Any) -> Any:
    if value is None or isinstance(value, dict):
        return value
    if str(value).strip().lower() != "balanced":
        raise ValueError("should be balanced, or a weight for each class that needs one, as in class_weights.cat=2")
    return "balanced"


ClassWeights = Annotated[dict[str, Positive] | Literal["balanced"] | None, BeforeValidator(_balanced_or_by_name)]
Chance = Annotated[float, Field(ge=0, le=1), NUMBER]
Part = Annotated[float, Field(ge=0.01, le=1), NUMBER]
Side = Annotated[int, Field(ge=2, le=2048), NUMBER]
NumClasses = Annotated[int, Field(ge=2, le=2**20), NUMBER]
Mean = Annotated[list[float], BeforeValidator(split_commas), AfterValidator(_per_channel)]
Deviation = Annotated[Mean, AfterValidator(_above_zero)]
Interpolation = Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], ANY_CASE]
LabelsFrom = Annotated[Literal["folders", "table"] | None, ANY_CASE]


class Preprocessing(Section):
    """How an image becomes a model's input. It belongs to the weights as much as their shapes do."""

    image_size: Side = 224
    crop: Part = 0.95
    interpolation: Interpolation = "bicubic"
    mean: Mean = [0.485, 0.456, 0.406]
    std: Deviation = [0.229, 0.224, 0.225]
    # By default a square is cut from the centre with timm's rounding. `centre` has transformers' rounding, `whole`
    # stretches the image to a square, and `aspect` keeps its shape in as many patches as the square has.
    framing: Literal["centre", "whole", "aspect"] | None = None
    patch_size: Side | None = None  # For `aspect`.

    @property
    def short_side(self) -> int:
        """Before the square is cut out."""
        exact = self.image_size / self.crop
        return int(exact) if self.framing is None else round(exact)


PREPROCESSING_SETTINGS = ("image_size", "crop", "interpolation", "mean", "std")  # Those that `data` can change.


class ClassifierSettings(ModelOrigin):
    num_classes: NumClasses | None = None
    stochastic_depth: Share = 0.0
    freeze_backbone: bool = False
    freeze_norms: bool = False
    head_lr_scale: Positive | None = None

    @model_validator(mode="after")
    def _freezes_trained_weights(self) -> Self:
        if not self.path and (self.freeze_backbone or self.freeze_norms):
            raise ValueError("freezes weights that are still random; give it a path to trained ones")
        return self


class ImageColumns(Section):
    image: str | None = None
    label: str | None = None


class ImageData(DataSection):
    validation_fraction: Share = 0.05
    columns: ImageColumns = ImageColumns()
    labels: LabelsFrom = None
    class_names: Annotated[list[str] | None, BeforeValidator(split_commas)] = None
    multi_label: bool | None = None
    image_size: Side | None = None
    crop: Part | None = None
    interpolation: Interpolation | None = None
    mean: Mean | None = None
    std: Deviation | None = None


class Augment(Section):
    crop_min: Part = 0.35
    flip: Chance = 0.5
    operations: Annotated[int, Field(ge=0, le=16), NUMBER] = 0
    magnitude: Annotated[float, Field(ge=0, le=30), NUMBER] = 6
    erase: Chance = 0.0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0


class ClassifyConfig(RunConfig):
    recipe: Annotated[Literal["classify"], ANY_CASE] = "classify"
    model: ClassifierSettings
    data: ImageData
    augment: Augment = Augment()
    loss: Annotated[Literal["softmax", "bce"], ANY_CASE] = "softmax"
    label_smoothing: Share = 0.0
    bce_threshold: Share | None = None
    class_weights: ClassWeights = None
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _adapts_trained_weights(self) -> Self:
        self.lora.check_for_encoder(self.model)
        return self
