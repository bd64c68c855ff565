"""What the loop needs from a recipe. The loop owns everything else."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.config import RunConfig
from meshwright.nn.weights import Arrays, Copies, Weight
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat

HostBatch = dict[str, np.ndarray]
Record = dict[str, Any]  # A line of metrics.jsonl.


class Objective(Protocol):
    """A model and its loss, without data or weights: enough to compile a step for any hardware."""

    trained: Mapping[str, Weight]
    frozen: Mapping[str, Weight]  # Loaded anew at each start.
    buffers: Mapping[str, Weight]  # Saved, and not trained. One that `loss` measures follows its measurements.
    copies: Mapping[str, Copies]
    # If the gradient's noise is wanted, the micro-batch from which to estimate it.
    noise_batch_size: int | None
    whole_batch: bool  # Whether examples affect each other, so that the batch is best left in one piece.
    unit: Literal["tokens", "examples"]  # In which targets and speed are counted.
    scores: tuple[str, ...]  # What `loss` measures beside the loss when it validates.
    lighter: str  # What to change if a step does not fit.
    tokens_per_example: int  # How often an example uses the average weight.
    flops_per_example: float  # Forward and backward, without rematerialisation.

    def blank(self, num_examples: int) -> HostBatch:
        """Examples that count for nothing, to pad a batch with."""

    def count(self, batch: Arrays) -> jax.Array:
        """The number of targets, which the loss is a mean over."""

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        """`loss` and its parts, each summed over targets and times `scale`. Validation passes no key."""

    def attention_kernel(self, hardware: Hardware, dtype: str, wanted: AttentionKernel | None) -> AttentionKernel: ...

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """An estimate for a device that holds `num_examples`."""

    def summed_values(self, remat: Remat) -> int:
        """How many activations of an example are summed over the `model` axis, forward and backward."""


@runtime_checkable
class Comparing(Protocol):
    """An objective that encodes each example alone, and then compares them all.

    Only `encode` is split into micro-batches. `loss` gets what it made of the whole batch.
    """

    def encode(self, weights: Arrays, batch: Arrays, training: bool, execution: Execution) -> Arrays: ...


def micro_batches_matter(objective: Objective) -> bool:
    return objective.whole_batch and not isinstance(objective, Comparing)


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[tuple[str, str]]  # Each a PNG in base64, and its caption.


@dataclass(frozen=True)
class Confusion:
    title: str
    names: list[str]
    counts: list[list[int]]  # A row for each true class, and a column for each guess.


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # The first is the header.


Exhibit = Gallery | Confusion | Table


class Recipe(Protocol):
    validation_sets: Mapping[str, range]  # The positions of each, by the name of its loss.
    adjustable: tuple[str, ...]  # Settings that change the result, and yet may change when the run resumes.
    facts: dict[str, str]  # What to tell people about the model and the data.
    notes: list[str]

    @property
    def config(self) -> RunConfig:
        """With every choice made."""

    @property
    def objective(self) -> Objective: ...

    def origin(self) -> dict[str, str]:
        """Fingerprints of what the run starts from. This is where weights are downloaded and checked."""

    def write_model_files(self, folder: Path) -> None:
        """Whatever, beside the weights, is needed to use the model."""

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        """These weights as they are before the first step."""

    def load_moments(self, moments: Mapping[str, Weight], mesh: Mesh) -> Arrays | None:
        """The optimiser's state before the first step, unless it starts afresh."""

    def learning_rate(self, done: int) -> float: ...

    def meter(self, history: Iterable[Record]) -> Callable[[Record], Record]:
        """Gives the function that adds the recipe's own figures to each step's."""

    def training_batch(self, positions: np.ndarray) -> HostBatch:
        """A function of the positions alone."""

    def validation_batch(self, positions: np.ndarray) -> HostBatch: ...

    def describe(self, positions: range) -> str:
        """Where the training examples at these positions come from."""

    def samples(self, weights: Arrays, execution: Execution) -> list[Sample]: ...

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        """For the report: once before the first step, and once after the last."""


@runtime_checkable
class Glimpsing(Protocol):
    """A recipe that also shows its work at each validation."""

    def glimpse(self, weights: Arrays, execution: Execution, title: str) -> Gallery | None: ...
