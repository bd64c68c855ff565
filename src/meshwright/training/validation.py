"""Measures a model on its run's held-out data."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from meshwright.io.terminal import counted, working
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import prefetched
from meshwright.training.setup import RunSetup
from meshwright.training.step import Program

PREFIX = "validation_"


def held_out_losses(
    setup: RunSetup, program: Program, weights: Arrays, on_batch: Callable[[], None]
) -> dict[str, float]:
    """Each set's loss, and as `validation_loss` that of all together, with their scores."""
    assert setup.task.config.batch_size
    size = min(setup.task.config.batch_size, program.micro_batch_size * program.micro_batches_per_loss)

    def summed(positions: range) -> np.ndarray:
        """The loss, the number of targets, and the task's scores."""

        def batch(start: int) -> Arrays:
            on_batch()
            wanted = range(start, min(start + size, positions.stop))
            return program.place(setup.batches.validation, wanted, program.micro_batches_per_loss)

        with working("Validating", f"on {counted(len(positions), 'held-out example')}"):
            sums = [program.validate(weights, each) for each in prefetched(batch, positions[::size])]
            return np.array(jax.device_get(sums), np.float64).sum(0)

    sums = {name: summed(each) for name, each in setup.batches.validation_sets.items()}
    if not sums:
        return {}
    sums["validation_loss"] = np.sum(list(sums.values()), 0)
    losses = {name: float(total / count) for name, (total, count, *_) in sums.items()}
    _, count, *scores = sums["validation_loss"]
    for name, total in zip(setup.task.scores, scores, strict=True):
        losses[PREFIX + name] = float(total / count)
    return losses


def held_out_figures(record: Mapping[str, Any]) -> dict[str, float]:
    """Of a line of the log, by their short names."""
    return {
        name.removeprefix(PREFIX): value
        for name, value in record.items()
        if name.startswith(PREFIX) and value is not None
    }
