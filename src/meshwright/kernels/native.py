"""Loads the compiled CPU kernels, and calls them from JAX."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import psutil

from meshwright.errors import first_line
from meshwright.io.terminal import warn
from meshwright.native import build

_HANDLERS = (
    "matmul",
    "add_outer_products",
    "add_low_rank",
    "cross_entropy",
    "adam",
    "packed_product",
    "grouped_product",
    "grouped_outer_products",
    "grouped_packed_product",
    "taps",
    "taps_gradients",
    "delta_step",
    "delta_sequences",
    "delta_gradients",
    "allocate",
    "paged_attention",
    "attention",
    "attention_gradients",
    "convolution",
    "convolution_gradient",
    "group_norm",
    "group_norm_gradients",
)


def in_use(platform: str) -> bool:
    """Whether programs for this platform call the native kernels. The first call may compile them."""
    return platform == "cpu" and build.wanted() and _library() is not None


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(build.Build.find().compile()))
    except build.NoKernels as error:
        warn(f"The faster CPU kernels are not in use, as {error.reason}. {error.fix}")
        return None
    except OSError as error:
        warn(f"The faster CPU kernels are not in use, as they cannot be loaded ({first_line(error)}).")
        return None
    for name in _HANDLERS:
        target = f"meshwright_{name}"
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
    library.meshwright_start(_num_threads())
    return library


def _num_threads() -> int:
    """One for each core that this process may use, and no more than its container's share."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def library_name() -> str:
    """It changes with the processor, the compiler and jaxlib."""
    library = _library()
    assert library
    return Path(library._name).name


def panel_width() -> int:
    """How many outputs of a packed matrix lie side by side."""
    library = _library()
    assert library
    return library.meshwright_panel_width()


def call(name: str, results: Any, *arrays: Any, in_place: Mapping[int, int] | None = None, **settings: Any) -> Any:
    """`results` have the shapes and types of the results. `in_place` maps an argument to the result that it becomes."""
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), results)
    kernel = jax.ffi.ffi_call(
        f"meshwright_{name}", shapes, vmap_method="sequential", input_output_aliases=dict(in_place or {})
    )
    return kernel(*arrays, **settings)
