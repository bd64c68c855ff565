"""For tests of the CPU's compiled kernels."""

import dataclasses

import jax
import pytest

from meshwright.kernels import native
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution


def executions(**changes):
    """One with the native kernels, and one without."""
    if not native.in_use("cpu"):
        pytest.skip("needs a C++ compiler, and MESHWRIGHT_KERNELS unset")
    plain = Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]), **changes)
    return dataclasses.replace(plain, native=True), plain
