"""The keys of a mesh-transformer-jax config, under their own names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.fields import ANY_CASE, NUMBER, Count, NonNegative, Section, Texts, Whole
from meshwright.errors import InputError

MTJ_FAMILY = "mesh_transformer_jax"  # Its `model_type` in a run's model folder.

MtjNorm = Literal[
    "layernorm", "layernorm-desync", "layernorm-nobias", "rmsnorm", "rmsnorm-bias", "scalenorm", "scalenorm-bias"
]
MtjPositions = Literal["rotary", "fixed", "t5"]


MtjSettings = str | Path | Mapping[str, Any]  # A config as a user gives it: a JSON file, or its keys.


def is_mtj(values: Mapping[str, Any]) -> bool:
    return "model" not in values and not {"d_model", "n_vocab", "cores_per_replica"}.isdisjoint(values)


def refuse_v2(evidence: str) -> InputError:
    return InputError(
        f"{evidence} mesh-transformer-jax's experimental v2 model, which has other layers and another checkpoint "
        "layout, and no counterpart here.",
        "Use v1, the model of GPT-J-6B.",
    )


class MtjArchitecture(Section):
    layers: Annotated[int, Field(gt=0, le=1024), NUMBER]
    d_model: Count
    n_heads: Count
    n_vocab: Annotated[int, Field(gt=0, le=2**22), NUMBER]
    seq: Annotated[int, Field(ge=2, le=2**20), NUMBER]
    norm: Annotated[MtjNorm, ANY_CASE]
    pe: Annotated[MtjPositions, ANY_CASE]
    pe_rotary_dims: Count | None = None

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def rotary_width(self) -> int | None:
        """The original slices the head, so a larger `pe_rotary_dims` means all of it."""
        return min(self.pe_rotary_dims or self.head_dim, self.head_dim) if self.pe == "rotary" else None

    @property
    def described(self) -> dict[str, Any]:
        """As a model's config.json holds it. Equal models have equal descriptions."""
        sizes = self.model_dump(include=set(MtjArchitecture.model_fields))
        return {"model_type": MTJ_FAMILY, **sizes, "pe_rotary_dims": self.rotary_width}

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.d_model % self.n_heads:
            raise ValueError(f"has a d_model of {self.d_model}, which does not divide into {self.n_heads} heads")
        if (self.rotary_width or 0) % 2:
            raise ValueError(f"has an odd rotary width, {self.rotary_width}")
        return self


class MtjConfig(MtjArchitecture):
    """What only training needs may be absent, as it is in the original's notebook."""

    cores_per_replica: Count = 1
    tpu_size: Count | None = None
    per_replica_batch: Count | None = None
    gradient_accumulation_steps: Count = 1
    warmup_steps: Whole | None = None
    anneal_steps: Whole | None = None
    lr: NonNegative | None = None
    end_lr: NonNegative | None = None
    weight_decay: NonNegative | None = None
    total_steps: Count | None = None
    bucket: str | None = None
    model_dir: str | None = None
    train_set: str | None = None
    val_set: dict[str, str] = {}
    val_batches: Whole = 0
    val_batch_multiplier: NonNegative = 1.0
    val_every: Count | None = None
    ckpt_every: Count | None = None
    keep_every: Count | None = None
    eval_harness_tasks: Texts = []
    name: str | None = None
    wandb_project: str | None = "mesh-transformer-jax"
    comment: str | None = None
    noise_scale_alpha: Annotated[float, Field(ge=0, le=1), NUMBER] = 0.01
    early_cast: bool | None = None

    @property
    def replicas(self) -> int:
        """Counted from the config alone, so that the batch is the same on any devices."""
        return max(1, (self.tpu_size or 0) // self.cores_per_replica)

    @property
    def micro_batch_size(self) -> int:
        return (self.per_replica_batch or 1) * self.replicas

    @property
    def location(self) -> str:
        """Where the original keeps the run. `bucket` may also be a folder, written from `/`, `.` or `~`."""
        if not (self.bucket and self.model_dir):
            raise InputError(
                "The config has no bucket and model_dir.", "Add them, or name a folder on the command line."
            )
        is_name = not (self.bucket.startswith(("/", ".", "~")) or "://" in self.bucket)
        return f"{'gs://' * is_name}{self.bucket.rstrip('/')}/{self.model_dir.strip('/')}"


class MtjStart(Section):
    """Where a run takes over from an original checkpoint. All but `fresh_opt` is read from that checkpoint."""

    fresh_opt: bool = False
    step: Whole = 0
    adam_count: Whole = 0
    file: Whole = 0  # The line of the index, and the record in that file, at which the data goes on.
    record: Whole = 0
