"""Where a model's weights are: nowhere yet, in safetensors, in a run, or in another program's checkpoint."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.nn.weights import Arrays, Weights, initialise
from meshwright.parallel.mesh import MeshShape, build_mesh


class WeightSource(Protocol):
    reference: str | None = None  # Names these weights from any working directory. Fresh ones have no name.
    stacked: bool = False  # Whether reading one layer of a weight costs as much as reading them all.
    checked_early: bool = False  # Whether a fingerprint is a cheap check of local files, worth making first.

    def in_bfloat16(self) -> bool:
        """Whether every matrix is stored in that type, and so loses nothing in it."""
        return False

    def fingerprint(self) -> str:
        """Quick on any size of model, and changed by any training. It may download the weights."""

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        """Any of the model's weights, stacked or a layer at a time. Each device reads only what it will hold."""

    def on_host(self, weights: Weights) -> dict[str, np.ndarray]:
        """Whole, in float32 or in the narrower type that they are stored in."""
        return jax.device_get(self.load(weights, one_device_mesh("cpu")))


@dataclass
class FreshWeights(WeightSource):
    seed: int
    label: str = "fresh"  # Stored runs hold it as their fingerprint.

    def fingerprint(self) -> str:
        return self.label

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        return {name: array.astype(dtype) for name, array in initialise(weights, mesh, self.seed).items()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def one_device_mesh(backend: str | None = None) -> Mesh:
    """For weights that this host reads alone."""
    return build_mesh(MeshShape(), jax.local_devices(backend=backend)[:1])
