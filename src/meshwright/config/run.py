"""The settings that every recipe has. `None` means "choose for me"; the run folder records what was chosen."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.fields import ANY_CASE, NUMBER, Count, NonNegative, Positive, Section, Share, Whole, split_commas

# Files may move, and may lie in different places on different hosts. What they hold is compared instead.
PATH_KEYS = (
    "model.path",
    "model.config",
    "model.tokenizer",
    "model.encoder",
    "model.video_from",
    "model.text_from",
    "data.path",
    "data.validation_path",
    "data.chat_template",
    "distill.teacher",
    "reward.functions",
)
# The beginnings of the keys that leave a run's result alone, and so may change when it resumes.
FREE_KEYS = (
    *("mesh", "compute.", "checkpoint_every", "keep_checkpoints", "keep_every", "validate_every", "samples.", "wandb_"),
    *("data.columns.", "data.views", "data.reading", "data.splits", "data.labels", "data.ignore", "data.quoted"),
    *("data.validation_limit", "patience", "best_by", "keep_best", "reward.validation_limit"),
    *PATH_KEYS,
)


def _mesh_text(value: Any) -> Any:
    return ",".join(f"{key}={size}" for key, size in value.items()) if isinstance(value, dict) else value


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adafactor", "lamb", "muon"], ANY_CASE] = "adamw"
    moments: Annotated[Literal["float32", "bfloat16", "int8"], ANY_CASE] = "float32"
    lr: Positive | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], ANY_CASE] = "cosine"
    warmup_steps: Whole | None = None
    warmup_fraction: Share | None = None
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    weight_decay: NonNegative = 0.0
    beta1: Share = 0.9
    beta2: Share = 0.999
    epsilon: Positive = 1e-8
    clip_norm: NonNegative = 1.0
    average_decay: Share = 0.0

    @model_validator(mode="after")
    def _has_moments_to_narrow(self) -> Self:
        if self.name == "adafactor" and self.moments != "float32":
            raise ValueError("is adafactor, which has no moments to narrow; leave out optimizer.moments")
        return self

    def warmup(self, num_steps: int) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        return min(2000, num_steps // 20) if self.warmup_fraction is None else round(self.warmup_fraction * num_steps)


class ModelOrigin(Section):
    """An architecture's `name`, with changes to it, or the `path` of trained weights."""

    name: Annotated[str | None, ANY_CASE] = None
    architecture: dict[str, Any] | None = None
    path: str | None = None

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.path or self.name):
            raise ValueError("needs either path, to fine-tune, or an architecture's name, to train from scratch")
        if self.path and self.architecture:
            raise ValueError("has a path, whose architecture cannot be changed")
        return self


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=4096), NUMBER] = 0
    alpha: Positive | None = None
    targets: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(split_commas)] = None

    def check_has_rank(self) -> None:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError("sets lora.alpha or lora.targets without lora.rank")

    def check_has_base(self, model: Any) -> None:
        self.check_has_rank()
        if self.rank and not model.path:
            raise ValueError("has a lora.rank, and adapts weights that are still random; give it a model.path")

    def check_for_encoder(self, model: Any) -> None:
        self.check_has_base(model)
        if self.rank and model.freeze_backbone:
            raise ValueError("has both a lora.rank and model.freeze_backbone, which trains the head alone; keep one")


class ComputeConfig(Section):
    dtype: Annotated[Literal["float32", "bfloat16"] | None, ANY_CASE] = None
    micro_batch_size: Count | None = None
    remat: Annotated[Literal["none", "mlp", "full"] | None, ANY_CASE] = None
    scan: bool | None = None
    attention: Annotated[Literal["plain", "blockwise", "cudnn", "splash"] | None, ANY_CASE] = None


class RunConfig(Section):
    recipe: str
    method: Annotated[str | None, ANY_CASE] = None  # The task, if it is not the recipe's usual one.
    model: Any
    data: Any
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(gt=0, le=2**20), NUMBER] | None = None
    seed: Whole = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: Annotated[str | None, BeforeValidator(_mesh_text)] = None
    compute: ComputeConfig = ComputeConfig()
    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    keep_every: Count | None = None
    validate_every: Count | None = None
    best_by: Annotated[str | None, ANY_CASE] = None  # The held-out metric that says which checkpoint is best.
    keep_best: bool = True
    patience: Count | None = None  # In validations.
    wandb_project: str | None = None
    wandb_name: str | None = None

    @property
    def first_step(self) -> int:
        """The steps that were taken elsewhere, before this run."""
        return 0

    @property
    def earlier_steps(self) -> int:
        """How many more steps the optimiser's moments have taken than the run counts."""
        return 0

    @property
    def best_metric(self) -> str:
        """As the log names it."""
        return f"validation_{(self.best_by or self._usual_metric).removeprefix('validation_')}"

    @property
    def _usual_metric(self) -> str:
        return "loss"

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("gives both steps and epochs; keep one")
        return self
