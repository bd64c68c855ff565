"""Runs a classifier over images, each exactly once, on any mesh."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.classify import Preprocessing
from meshwright.data.images.augment import centre_crops
from meshwright.data.images.labels import Labelled
from meshwright.data.images.stored_image import StoredImage
from meshwright.kernels.tuning import TUNING
from meshwright.models.batched import apply
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.coatnet.model import CoAtNet, normalised
from meshwright.nn.losses import classification_scores
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


def score(
    model: CoAtNet, preprocessing: Preprocessing, examples: Labelled, execution: Execution, num_guesses: int
) -> dict[str, np.ndarray]:
    """For each image: its `loss`, `top1` and `top5`, the likeliest classes as `guesses`, and their `probabilities`."""

    def run(model: CoAtNet, batch: Arrays) -> Arrays:
        logits, _ = model(normalised(batch["pixels"], preprocessing), execution)
        probabilities, guesses = jax.lax.top_k(jax.nn.softmax(logits), min(num_guesses, logits.shape[1]))
        return classification_scores(logits, batch["labels"]) | {"probabilities": probabilities, "guesses": guesses}

    return _apply(run, model, preprocessing, examples, execution)


def features_of(model: CoAtNetModel, pixels: Sequence[np.ndarray], execution: Execution) -> np.ndarray:
    """What the head reads, for each image."""
    preprocessing = model.description.preprocessing

    def run(model: CoAtNet, batch: Arrays) -> Arrays:
        features, _ = model.features(normalised(batch["pixels"], preprocessing), execution)
        return {"features": features[:, 0].astype(jnp.float32)}

    examples = Labelled([StoredImage("", None, pixels=each) for each in pixels], np.zeros(len(pixels), np.int32))
    return _apply(run, model.on_devices(execution.mesh), preprocessing, examples, execution)["features"]


def _apply(
    run: Callable[[CoAtNet, Arrays], Arrays],
    model: CoAtNet,
    preprocessing: Preprocessing,
    examples: Labelled,
    execution: Execution,
) -> dict[str, np.ndarray]:
    def read(indices: np.ndarray) -> HostBatch:
        own = examples.subset(indices)
        return {"pixels": centre_crops(own.images, preprocessing), "labels": own.labels}

    most = TUNING[execution.platform].pixels_per_device // model.image_size**2
    return apply(run, model, read, len(examples.images), most, execution, "image")
