"""The Fréchet distance between two sets of pictures, in the features of a classifier."""

from collections.abc import Sequence

import numpy as np

from meshwright.data.images.stored_image import Picture
from meshwright.models.batched import apply
from meshwright.models.coatnet.family import Source
from meshwright.models.coatnet.model import CoAtNet
from meshwright.models.coatnet.scoring import PIXELS_A_DEVICE
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.sharding import Execution
from meshwright.tasks.classify.batches import viewed
from meshwright.tasks.classify.task import normalised


def frechet(one: np.ndarray, other: np.ndarray) -> float:
    """Between Gaussians fitted to the rows of each.

    With the centred rows as QR, the trace of the root of the covariances' product is the sum of the singular values
    of the two R's product. That needs no matrix root, and holds with fewer rows than columns.
    """
    sets = [each.astype(np.float64) for each in (one, other)]
    first, second = (np.linalg.qr(each - each.mean(0), mode="r") / (len(each) - 1) ** 0.5 for each in sets)
    spreads = np.square(first).sum() + np.square(second).sum() - 2 * np.linalg.norm(first @ second.T, "nuc")
    return max(0.0, float(np.square(sets[0].mean(0) - sets[1].mean(0)).sum() + spreads))


def distance(classifier: Source, real: np.ndarray, drawn: np.ndarray, execution: Execution) -> float:
    blueprint, preprocessing = classifier.description.blueprint(), classifier.description.preprocessing
    pictures: Sequence[Picture] = [Picture("", None, pixels=each) for each in (*real, *drawn)]

    def run(model: CoAtNet, batch: Arrays) -> Arrays:
        return {
            "features": model.features(normalised(batch["pixels"], preprocessing), execution)[0][:, 0].astype("float32")
        }

    features = apply(
        run,
        fill(blueprint, classifier.load(named(blueprint), execution.mesh)),
        lambda rows: {"pixels": viewed([pictures[each] for each in rows], preprocessing)},
        len(pictures),
        PIXELS_A_DEVICE[execution.platform] // blueprint.image_size**2,
        execution,
        "picture",
    )["features"]
    return frechet(features[: len(real)], features[len(real) :])
