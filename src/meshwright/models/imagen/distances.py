"""Distances between two sets of images, from a row of features for each image."""

import numpy as np

_BLOCK = 2048


def frechet_distance(one: np.ndarray, other: np.ndarray) -> float:
    """Between Gaussians fitted to the rows of each, as in FID (Heusel et al. 2017).

    With the centred rows as QR, the trace of the root of the covariances' product is the sum of the singular values
    of the two R's product. That needs no matrix root, and holds with fewer rows than columns.
    """
    sets = [each.astype(np.float64) for each in (one, other)]
    first, second = (np.linalg.qr(each - each.mean(0), mode="r") / (len(each) - 1) ** 0.5 for each in sets)
    spreads = np.square(first).sum() + np.square(second).sum() - 2 * np.linalg.norm(first @ second.T, "nuc")
    return max(0.0, float(np.square(sets[0].mean(0) - sets[1].mean(0)).sum() + spreads))


def kernel_distance(one: np.ndarray, other: np.ndarray) -> float:
    """KID (Binkowski et al. 2018): an unbiased estimate of the squared MMD with a cubic kernel. It may be negative."""
    one, other = (each.astype(np.float64) for each in (one, other))
    width = one.shape[1]

    def total(left: np.ndarray, right: np.ndarray) -> float:
        blocks = (left[start : start + _BLOCK] for start in range(0, len(left), _BLOCK))
        return sum(((block @ right.T / width + 1) ** 3).sum() for block in blocks)

    def within(rows: np.ndarray) -> float:
        with_itself = ((np.square(rows).sum(1) / width + 1) ** 3).sum()
        return (total(rows, rows) - with_itself) / (len(rows) * (len(rows) - 1))

    return float(within(one) + within(other) - 2 * total(one, other) / (len(one) * len(other)))
