"""Runs a classifier over pictures, each exactly once, on any mesh."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from meshwright.config.classify import Preprocessing
from meshwright.data.pictures.labels import Labelled
from meshwright.models.coatnet import CoAtNet
from meshwright.recipes.classify.dataset import viewed
from meshwright.recipes.classify.objective import judged, normalised
from meshwright.runtime.sharding import Axis, Execution
from meshwright.terminal import counted, progress
from meshwright.training.feed import prefetched

_PIXELS_A_DEVICE = {"cpu": 2**17, "gpu": 2**22, "tpu": 2**22}


class Scores(NamedTuple):
    """A row for each picture."""

    loss: np.ndarray
    top1: np.ndarray
    top5: np.ndarray
    probabilities: np.ndarray  # Of the likeliest classes, which are the `guesses`.
    guesses: np.ndarray


def score(
    model: CoAtNet, preprocessing: Preprocessing, examples: Labelled, execution: Execution, num_guesses: int
) -> Scores:
    count, side, shards = len(examples.pictures), model.image_size, execution.mesh.size // execution.mesh.shape["model"]
    size = shards * min(-(-count // shards), max(1, _PIXELS_A_DEVICE[execution.platform] // side**2))
    sharding = execution.sharding(Axis("batch", size))

    def batch(start: int) -> tuple[jax.Array, ...]:
        rows = np.minimum(np.arange(start, start + size), count - 1)  # The last picture pads the last batch.

        @functools.cache
        def part(first: int | None, stop: int | None) -> tuple[np.ndarray, np.ndarray]:
            own = examples.subset(rows[first:stop])
            return viewed(own.pictures, preprocessing), own.labels

        def placed(which: int, *shape: int) -> jax.Array:
            return jax.make_array_from_callback(
                (size, *shape),
                sharding,
                lambda index: part(index[0].start, index[0].stop)[which],  # type: ignore[index]
            )

        return placed(0, side, side, 3), placed(1)

    @functools.partial(jax.jit, out_shardings=execution.sharding())
    def run(model: CoAtNet, pixels: jax.Array, labels: jax.Array) -> Sequence[jax.Array]:
        with execution.precision():
            logits, _ = model(normalised(pixels, preprocessing), execution)
        figures, best = judged(logits, labels), jax.lax.top_k(jax.nn.softmax(logits), min(num_guesses, logits.shape[1]))
        return figures["loss"], figures["top1"], figures["top5"], *best

    results = []
    with progress("Scoring", count) as update:
        for inputs in prefetched(batch, range(0, count, size)):
            results.append(jax.device_get(run(model, *inputs)))
            done = min(count, len(results) * size)
            update(done, f"{done:,} of {counted(count, 'picture')}")
    return Scores(*(np.concatenate(column)[:count] for column in zip(*results, strict=True)))
