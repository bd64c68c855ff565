"""Every setting of a run. `None` means "choose for me"; the run folder records what was chosen."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# Of generating, on the command line, from Python, and for a run's samples.
DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE = 64, 0.7


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _mesh_text(value: Any) -> Any:
    return ",".join(f"{key}={size}" for key, size in value.items()) if isinstance(value, dict) else value


_NUMBER = BeforeValidator(_not_a_switch)
_ANY_CASE = BeforeValidator(_lower)
Count = Annotated[int, Field(gt=0, lt=2**31), _NUMBER]
Whole = Annotated[int, Field(ge=0, lt=2**31), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Texts = Annotated[list[str], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelConfig(Section):
    path: str | None = None
    architecture: dict[str, Any] | None = None
    tokenizer: str | None = None
    quantize: Annotated[Literal["int8"] | None, _ANY_CASE] = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.architecture is None):
            raise ValueError("needs either path, to fine-tune, or architecture, to train from scratch")
        if self.architecture is not None and self.tokenizer is None:
            raise ValueError("needs a tokenizer (a hub id or a folder) to train from scratch")
        return self


class Columns(Section):
    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    messages: str = "messages"


class DataConfig(Section):
    path: Annotated[Texts, Field(min_length=1)]
    weights: Annotated[list[Positive] | None, BeforeValidator(_split_commas)] = None
    seq_len: Annotated[int, Field(ge=2, le=2**20)] | None = None
    validation_fraction: Share = 0.05
    validation_path: Texts = []
    columns: Columns = Columns()
    chat_template: str | None = None

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.path):
            raise ValueError(f"has {len(self.path)} paths but {len(self.weights)} weights")
        return self


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adafactor"], _ANY_CASE] = "adamw"
    lr: Positive | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], _ANY_CASE] = "cosine"
    warmup_steps: Whole | None = None
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    weight_decay: NonNegative = 0.0
    beta1: Share = 0.9
    beta2: Share = 0.999
    epsilon: Positive = 1e-8
    clip_norm: NonNegative = 1.0


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=4096), _NUMBER] = 0
    alpha: Positive | None = None
    targets: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(_split_commas)] = None


class SamplesConfig(Section):
    prompts: Texts | None = None
    max_tokens: Whole = 40


class ComputeConfig(Section):
    dtype: Annotated[Literal["float32", "bfloat16"] | None, _ANY_CASE] = None
    micro_batch_size: Count | None = None
    remat: Annotated[Literal["none", "mlp", "full"] | None, _ANY_CASE] = None
    scan: bool | None = None
    attention: Annotated[Literal["plain", "blockwise", "cudnn", "splash"] | None, _ANY_CASE] = None


class Config(Section):
    recipe: Annotated[Literal["language"], _ANY_CASE] = "language"
    model: ModelConfig
    data: DataConfig
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(gt=0, le=2**20), _NUMBER] | None = None
    seed: Whole = 0
    z_loss: NonNegative = 0.0
    dropout: Share = 0.0
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    mesh: Annotated[str | None, BeforeValidator(_mesh_text)] = None
    compute: ComputeConfig = ComputeConfig()
    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    validate_every: Count | None = None
    samples: SamplesConfig = SamplesConfig()
    wandb_project: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("gives both steps and epochs; keep one")
        if self.lora.rank and self.model.path is None:
            raise ValueError("asks for LoRA, which adapts trained weights, but has no model.path")
        if self.model.quantize and not self.lora.rank:
            raise ValueError("quantises the weights, which can then train only through adapters; add --lora RANK")
        if not self.lora.rank and (self.lora.alpha or self.lora.targets):
            raise ValueError("sets lora.alpha or lora.targets without lora.rank")
        return self
