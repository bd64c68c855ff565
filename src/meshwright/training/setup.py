"""What most recipes and objectives do alike. Each overrides what it does differently."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.config import RunConfig
from meshwright.data.order import shuffled
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.nn.weights import Arrays, Copies, Weight
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import AttentionKernel, Execution
from meshwright.training.optimizer import learning_rate
from meshwright.training.task import Exhibit, Record, Sample

_MOST_HELD_OUT = 10_000


class PlainObjective:
    """A mean over examples, each of which has 1 in the batch's `weights`, or 0 if it is blank."""

    frozen: Mapping[str, Weight] = MappingProxyType({})
    buffers: Mapping[str, Weight] = MappingProxyType({})
    copies: Mapping[str, Copies] = MappingProxyType({})
    noise_batch_size: int | None = None
    unit: Literal["tokens", "examples"] = "examples"
    scores: tuple[str, ...] = ()
    whole_batch = False
    image_size: int

    def count(self, batch: Arrays) -> jax.Array:
        return batch["weights"].sum()

    def attention_kernel(self, hardware: Hardware, dtype: str, wanted: AttentionKernel | None) -> AttentionKernel:
        if wanted not in (None, "plain"):
            raise InputError(f"compute.attention={wanted} is only for language models.", "Leave it to be chosen.")
        return "plain"


class PlainRecipe(abc.ABC):
    """One list of examples, in a new order each epoch."""

    config: Any
    notes: list[str]
    adjustable: tuple[str, ...] = ()

    @abc.abstractmethod
    def listing(self, positions: np.ndarray) -> list[dict[str, str]]:
        """The `file` and the `label` of the training example at each position."""

    def describe(self, positions: range) -> str:
        more = f" and {len(positions) - 4:,} more" if len(positions) > 4 else ""
        return "; ".join(each["file"] for each in self.listing(np.array(positions[:4]))) + more

    def preview(self, step: int) -> dict[str, Any]:
        if not 1 <= step <= self.config.steps:
            raise InputError(f"There is no step {step:,}.", f"Give --show-step 1 to {self.config.steps:,}.")
        positions = np.arange(self.config.batch_size) + (step - 1) * self.config.batch_size
        return {"step": step, "pictures": self.listing(positions), "notes": self.notes}

    def load_moments(self, moments: Mapping[str, Weight], mesh: Mesh) -> Arrays | None:
        return None

    def learning_rate(self, done: int) -> float:
        return learning_rate(self.config.optimizer, done, self.config.steps)

    def meter(self, history: Iterable[Record]) -> Callable[[Record], Record]:
        return lambda record: record

    def samples(self, weights: Arrays, execution: Execution) -> list[Sample]:
        return []

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        return []


def schedule(config: RunConfig, count: int, held_out: int, batch_size: int, epochs: float, lr: float) -> dict[str, Any]:
    """The settings that follow from the number of examples. The last three arguments are defaults."""
    batch_size = config.batch_size or min(batch_size, count)
    steps = config.steps or max(1, math.ceil(round((config.epochs or epochs) * count / batch_size, 6)))
    interval = max(10, math.ceil(steps / 10), math.ceil(3 * held_out / batch_size))
    return {
        "steps": steps,
        "batch_size": batch_size,
        "validate_every": config.validate_every or min(interval, 5000),
        "optimizer.lr": config.optimizer.lr or lr,
        "optimizer.warmup_steps": config.optimizer.warmup(steps),
    }


def schedule_text(config: RunConfig, count: int, noun: str) -> str:
    assert config.steps and config.batch_size
    return (
        f"{counted(config.steps, 'step')} of {counted(config.batch_size, noun)} "
        f"({config.steps * config.batch_size / count:,.2f} epochs); {config.optimizer.name} at {config.optimizer.lr:g}"
    )


def hold_out(count: int, fraction: float, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and those to validate on, whatever the seed."""
    rows, held = shuffled(np.arange(count), count, "held out"), min(_MOST_HELD_OUT, int(count * fraction))
    if fraction and not held:
        notes.append("There is too little data to hold any out for validation.")
    return np.sort(rows[held:]), np.sort(rows[:held])
