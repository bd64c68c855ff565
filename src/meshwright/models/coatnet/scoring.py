"""Runs a classifier over pictures, each exactly once, on any mesh."""

from typing import NamedTuple

import jax
import numpy as np

from meshwright.config.classify import Preprocessing
from meshwright.data.images.labels import Labelled
from meshwright.models.batched import apply
from meshwright.models.coatnet.model import CoAtNet
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.tasks.classify.batches import viewed
from meshwright.tasks.classify.task import judged, normalised
from meshwright.training.task import HostBatch

PIXELS_A_DEVICE = {"cpu": 2**17, "gpu": 2**22, "tpu": 2**22}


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
    def read(rows: np.ndarray) -> HostBatch:
        own = examples.subset(rows)
        return {"pixels": viewed(own.pictures, preprocessing), "labels": own.labels}

    def run(model: CoAtNet, batch: Arrays) -> Arrays:
        logits, _ = model(normalised(batch["pixels"], preprocessing), execution)
        probabilities, guesses = jax.lax.top_k(jax.nn.softmax(logits), min(num_guesses, logits.shape[1]))
        return judged(logits, batch["labels"]) | {"probabilities": probabilities, "guesses": guesses}

    most = PIXELS_A_DEVICE[execution.platform] // model.image_size**2
    return Scores(**apply(run, model, read, len(examples.pictures), most, execution, "picture"))
