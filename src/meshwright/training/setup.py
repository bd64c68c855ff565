"""A run that is ready for the loop, and the choices that every task makes in the same way."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jax.sharding import Mesh

from meshwright.config.load import revised
from meshwright.config.run import RunConfig
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.models.family import ModelFamily
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.training.batches import Batches
from meshwright.training.figures import Figure, Gallery
from meshwright.training.task import Task

Config = TypeVar("Config", bound=RunConfig)
Record = dict[str, Any]  # A line of metrics.jsonl.


Callback = Callable[[Record], Any]  # A user's. It is given each step's record, and ends the run by returning True.


class Sample(NamedTuple):
    prompt: str
    text: str
    expected: str | None = None


class ReplyJudge(Protocol):
    """Validates by what the model generates."""

    names: Sequence[str]  # Of the figures that it gives.

    def __call__(self, weights: Arrays, execution: Execution, step: int) -> dict[str, float]: ...


class Rollouts(Protocol):
    """Makes the examples of an on-policy task, which its `Batches` then hand out."""

    num_steps: int  # That are taken on the same examples. A run is saved only between two such stretches.

    def sample(self, weights: Arrays, execution: Execution, done: int) -> Record:
        """For the steps after `done`. It gives figures to log with them."""


@dataclass(frozen=True)
class RunSetup:
    task: Task
    batches: Batches
    facts: dict[str, str]  # What to tell people about the model and the data.
    notes: list[str]

    # Callbacks for the report. Each is given the model's weights.
    # Before and after training, a text for each of some prompts:
    samples: Callable[[Arrays, Execution], list[Sample]] | None = None
    # Before and after training; the last argument says whether it is after:
    figures: Callable[[Arrays, Execution, bool], list[Figure]] | None = None
    # At each validation, with the title to use:
    progress_gallery: Callable[[Arrays, Execution, str], Gallery | None] | None = None

    # For a run that takes over from another program: the learning rate after so many steps, the optimiser's first
    # state, and a function that, given the log so far, gives one that adds figures to each step's.
    learning_rate: Callable[[int], float] | None = None
    first_moments: Callable[[Mesh], Arrays] | None = None
    meter: Callable[[Iterable[Record]], Callable[[Record], Record]] | None = None

    judge: ReplyJudge | None = None
    rollouts: Rollouts | None = None
    callbacks: Sequence[Callback] = ()
    chats: bool = False  # Whether the examples are in a chat template, so that the model is best prompted in it.

    def origin(self) -> dict[str, str]:
        return self.task.origin() | self.batches.origin()

    @property
    def validation_metrics(self) -> list[str]:
        """Those that a validation logs."""
        sets = self.batches.validation_sets
        names = [*(("loss", *self.task.scores) if sets else ()), *(self.judge.names if self.judge else ())]
        return list(dict.fromkeys([*(f"validation_{name}" for name in names), *sets]))

    def preview(self, step: int) -> dict[str, Any]:
        config = self.task.config
        assert config.steps and config.batch_size
        first = config.first_step + 1
        step = first if step == 1 else step
        if not first <= step <= config.steps:
            raise InputError(f"There is no step {step:,}.", f"Give --show-step {first:,} to {config.steps:,}.")
        positions = np.arange((step - 1) * config.batch_size, step * config.batch_size)
        return {"step": step, **self.batches.preview(positions), "notes": self.notes}


def scheduled(
    config: Config,
    num_training: int,
    num_held_out: int,
    *,
    batch_size: int,
    epochs: float,
    lr: float,
    longest_validation_gap: int = 5000,
) -> Config:
    """With the settings that follow from the number of examples. The keyword arguments are the task's defaults."""
    batch_size = config.batch_size or min(batch_size, num_training)
    steps = config.steps or max(1, math.ceil(round((config.epochs or epochs) * num_training / batch_size, 6)))
    # About ten validations, unless they would take a large share of the time.
    gap = max(10, math.ceil(steps / 10), math.ceil(3 * num_held_out / batch_size))
    choices = {
        "steps": steps,
        "batch_size": batch_size,
        "validate_every": config.validate_every or min(gap, longest_validation_gap),
        "optimizer.lr": config.optimizer.lr or lr,
        "optimizer.warmup_steps": config.optimizer.warmup(steps),
    }
    return revised(config, choices)


def pinned(config: Config, model: ModelFamily, sources: Iterable[Any], validation_sources: Iterable[Any]) -> Config:
    """With the model and the data named so that the run finds them again from any working directory."""
    paths = {
        "model.path": model.weights.reference,
        "data.path": [source.reference for source in sources],
        "data.validation_path": [source.reference for source in validation_sources],
    }
    return revised(config, paths)


def schedule_text(config: RunConfig, num_training: int, noun: str) -> str:
    assert config.steps and config.batch_size
    epochs = config.steps * config.batch_size / num_training
    return (
        f"{counted(config.steps, 'step')} of {counted(config.batch_size, noun)} ({epochs:,.2f} epochs); "
        f"{config.optimizer.name} at {config.optimizer.lr:g}"
    )
