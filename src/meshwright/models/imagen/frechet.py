"""The Fréchet distance between two sets of images, in the features of a classifier."""

import numpy as np


def frechet_distance(one: np.ndarray, other: np.ndarray) -> float:
    """Between Gaussians fitted to the rows of each.

    With the centred rows as QR, the trace of the root of the covariances' product is the sum of the singular values
    of the two R's product. That needs no matrix root, and holds with fewer rows than columns.
    """
    sets = [each.astype(np.float64) for each in (one, other)]
    first, second = (np.linalg.qr(each - each.mean(0), mode="r") / (len(each) - 1) ** 0.5 for each in sets)
    spreads = np.square(first).sum() + np.square(second).sum() - 2 * np.linalg.norm(first @ second.T, "nuc")
    return max(0.0, float(np.square(sets[0].mean(0) - sets[1].mean(0)).sum() + spreads))
