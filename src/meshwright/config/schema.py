"""Every setting of a run. `None` means "choose for me"; the run folder records what was chosen."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.config.fields import (
    ANY_CASE,
    NUMBER,
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
    Texts,
    Whole,
    split_commas,
)
from meshwright.config.mtj import MtjConfig, MtjStart

# Of generating, on the command line, from Python, and for a run's samples.
DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE = 64, 0.7


def _mesh_text(value: Any) -> Any:
    return ",".join(f"{key}={size}" for key, size in value.items()) if isinstance(value, dict) else value


class ModelConfig(Section):
    path: str | None = None
    config: str | None = None
    architecture: dict[str, Any] | None = None
    tokenizer: str | None = None
    quantize: Annotated[Literal["int8"] | None, ANY_CASE] = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.architecture is None):
            raise ValueError("needs either path, to fine-tune, or architecture, to train from scratch")
        return self


class Columns(Section):
    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    messages: str = "messages"


class DataConfig(Section):
    path: Annotated[Texts, Field(min_length=1)]
    weights: Annotated[list[Positive] | None, BeforeValidator(split_commas)] = None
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
    name: Annotated[Literal["adamw", "adafactor"], ANY_CASE] = "adamw"
    lr: Positive | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], ANY_CASE] = "cosine"
    warmup_steps: Whole | None = None
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    weight_decay: NonNegative = 0.0
    beta1: Share = 0.9
    beta2: Share = 0.999
    epsilon: Positive = 1e-8
    clip_norm: NonNegative = 1.0


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=4096), NUMBER] = 0
    alpha: Positive | None = None
    targets: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(split_commas)] = None


class SamplesConfig(Section):
    prompts: Texts | None = None
    max_tokens: Whole = 40


class ComputeConfig(Section):
    dtype: Annotated[Literal["float32", "bfloat16"] | None, ANY_CASE] = None
    micro_batch_size: Count | None = None
    remat: Annotated[Literal["none", "mlp", "full"] | None, ANY_CASE] = None
    scan: bool | None = None
    attention: Annotated[Literal["plain", "blockwise", "cudnn", "splash"] | None, ANY_CASE] = None


class Config(Section):
    recipe: Annotated[Literal["language"], ANY_CASE] = "language"
    model: ModelConfig
    data: DataConfig
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(gt=0, le=2**20), NUMBER] | None = None
    seed: Whole = 0
    z_loss: NonNegative = 0.0
    dropout: Share = 0.0
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    mesh: Annotated[str | None, BeforeValidator(_mesh_text)] = None
    compute: ComputeConfig = ComputeConfig()
    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    keep_every: Count | None = None
    validate_every: Count | None = None
    samples: SamplesConfig = SamplesConfig()
    wandb_project: str | None = None
    wandb_name: str | None = None
    mtj: MtjConfig | None = None
    start: MtjStart = MtjStart()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("gives both steps and epochs; keep one")
        if self.model.path is None and self.model.tokenizer is None and self.mtj is None:
            raise ValueError("needs a tokenizer to train from scratch: set model.tokenizer to a hub id or a folder")
        if self.start != MtjStart() and self.mtj is None:
            raise ValueError("sets start.*, which is only for a mesh-transformer-jax config")
        if self.model.quantize and not self.lora.rank:
            raise ValueError("quantises the weights, which can then train only through adapters; add --lora RANK")
        if not self.lora.rank and (self.lora.alpha or self.lora.targets):
            raise ValueError("sets lora.alpha or lora.targets without lora.rank")
        return self
