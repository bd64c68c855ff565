"""What the self-test compares with, and how."""

import contextlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution


class Comparison(NamedTuple):
    method: str
    difference: float
    bound: float


def plain_execution(hardware: Hardware) -> Execution:
    """In float32 with no kernel of ours, on the CPU if JAX has started that too.

    The platform only chooses among our ways to compute, and a GPU's are XLA's own operations.
    """
    device = hardware.devices[0]
    with contextlib.suppress(RuntimeError):
        device = jax.local_devices(backend="cpu")[0]
    return Execution(build_mesh(MeshShape(), [device]), np.dtype("float32"), "gpu", "plain")


def difference(found: Any, expected: Any) -> float:
    """The length of the error as a share of the expected length, for the array in which that is largest."""
    shares = []
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        shares.append(float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)))
    return max(share if math.isfinite(share) else math.inf for share in shares)
