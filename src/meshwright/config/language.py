"""The settings of a language model's run."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.compat.mtj.config import MtjConfig, MtjStart
from meshwright.config.fields import (
    ANY_CASE,
    DataSection,
    NonNegative,
    Positive,
    Section,
    Share,
    Texts,
    Whole,
    split_commas,
)
from meshwright.config.post_training import DistillConfig, GrpoConfig, PreferenceConfig, RewardConfig
from meshwright.config.run import LoraConfig, RunConfig

# Of generating, on the command line, from Python, and for a run's samples.
DEFAULT_MAX_TOKENS = 64
DEFAULT_TEMPERATURE = 0.7


class ModelConfig(Section):
    path: str | None = None
    config: str | None = None
    architecture: dict[str, Any] | None = None
    tokenizer: str | None = None
    quantize: Annotated[Literal["int8", "int4"] | None, ANY_CASE] = None
    add_tokens: Annotated[list[str], BeforeValidator(split_commas), Field(max_length=2**16)] = []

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
    input: str | None = None
    chosen: str = "chosen"
    rejected: str = "rejected"
    label: str = "label"


PREFERENCE_COLUMNS = frozenset(("chosen", "rejected", "label"))


class DataConfig(DataSection):
    weights: Annotated[list[Positive] | None, BeforeValidator(split_commas)] = None
    seq_len: Annotated[int, Field(ge=2, le=2**20)] | None = None
    validation_fraction: Share = 0.05
    validation_limit: Whole | None = None
    columns: Columns = Columns()
    ignore: Annotated[list[str], BeforeValidator(split_commas)] = []
    chat: bool | None = None
    system: str | None = None
    roles: dict[str, str] = {}
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    allow_special_tokens: bool = False

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.path):
            raise ValueError(f"has {len(self.path)} paths but {len(self.weights)} weights")
        return self


# The keys of `data` that decide which examples a file gives.
EXAMPLE_SETTINGS = (
    "columns",
    "ignore",
    "splits",
    "quoted",
    "chat",
    "system",
    "roles",
    "chat_template_kwargs",
    "allow_special_tokens",
)


class SamplesConfig(Section):
    prompts: Texts | None = None
    max_tokens: Whole = 40


class ExpertsConfig(Section):
    balance: Annotated[Literal["loss", "bias", "none"] | None, ANY_CASE] = None
    loss_weight: NonNegative | None = None
    bias_rate: Positive | None = None


def _table_names(value: Any) -> Any:
    """Takes transformers' names for them too."""
    theirs = {"embed_tokens": "embedding", "wte": "embedding", "lm_head": "head"}
    names = split_commas(value)
    return sorted({theirs.get(str(name).lower(), str(name).lower()) for name in names}) if names else []


class DecoderLoraConfig(LoraConfig):
    dropout: Share = 0.0
    train: Annotated[list[Literal["embedding", "head"]], BeforeValidator(_table_names)] = []  # Whole, beside adapters.


class LanguageConfig(RunConfig):
    recipe: Annotated[Literal["language"], ANY_CASE] = "language"
    model: ModelConfig
    data: DataConfig
    z_loss: NonNegative = 0.0
    dropout: Share = 0.0
    loss_function: str | None = None  # The user's, in place of the cross-entropy.
    lora: DecoderLoraConfig = DecoderLoraConfig()
    preference: PreferenceConfig = PreferenceConfig()
    grpo: GrpoConfig = GrpoConfig()
    reward: RewardConfig = RewardConfig()
    distill: DistillConfig = DistillConfig()
    experts: ExpertsConfig = ExpertsConfig()
    samples: SamplesConfig = SamplesConfig()
    mtj: MtjConfig | None = None
    start: MtjStart = MtjStart()

    @property
    def first_step(self) -> int:
        return self.start.step

    @property
    def earlier_steps(self) -> int:
        return self.start.adam_count - self.start.step

    @property
    def _usual_metric(self) -> str:
        return "reward" if self.reward.functions else "loss"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model.path is None and self.model.tokenizer is None and self.mtj is None:
            raise ValueError("needs a tokenizer to train from scratch: set model.tokenizer to a hub id or a folder")
        if self.start != MtjStart() and self.mtj is None:
            raise ValueError("sets start.*, which is only for a mesh-transformer-jax config")
        if self.model.quantize and not self.lora.rank:
            raise ValueError("quantises the weights, which can then train only through adapters; add --lora RANK")
        if self.start.adam_count and self.optimizer.moments != "float32":
            raise ValueError("continues from stored moments, which are in float32; leave out optimizer.moments")
        self.lora.check_has_rank()
        if not self.lora.rank and (self.lora.dropout or self.lora.train):
            raise ValueError("sets lora.dropout or lora.train without lora.rank")
        if self.reward.weights is not None and len(self.reward.weights) != len(self.reward.functions):
            raise ValueError(f"has {len(self.reward.functions)} rewards but {len(self.reward.weights)} reward.weights")
        if self.loss_function and self.z_loss:
            raise ValueError("has both a loss of its own and a z_loss, which belongs to the cross-entropy")
        if self.mtj and (self.loss_function or self.reward.functions or self.model.add_tokens):
            raise ValueError("is mesh-transformer-jax's, which has no loss_function, reward or model.add_tokens")
        return self
