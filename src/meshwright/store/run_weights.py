"""The weights that a run offers for use, read from one of its checkpoints onto any mesh."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.models.loader import checkpoint_of
from meshwright.nn.weights import Arrays, Weight, abstract
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import sharding_for
from meshwright.store.run_folder import RunFolder
from meshwright.training.step import weights_part


def resized(table: np.ndarray, spec: Weight, method: str) -> np.ndarray:
    """A table of positions for another resolution."""
    if table.shape == spec.shape:
        return table
    return np.asarray(jax.image.resize(table, spec.shape, method, antialias=False))


class StoredWeights:
    def __init__(self, run: RunFolder, step: int | None, held: Mapping[str, Weight], buffers: Collection[str]) -> None:
        """`held` is the run's whole model, of which it did not train the `buffers`."""
        self._run, self.held, (self.step, self.reference) = run, held, checkpoint_of(run, step)
        part = weights_part(run.read()[0])
        self._parts = {name: "buffers" if name in buffers and part != "average" else part for name in held}

    def fingerprint(self, name: str) -> str:
        """Of one small weight, which any step of training moves."""
        return hashlib.sha256(jax.device_get(self._read([name], _own_mesh())[name]).tobytes()).hexdigest()

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, method: str = "bilinear") -> Arrays:
        """In float32. Those that are wanted in another shape are interpolated."""
        changed = {name: spec for name, spec in weights.items() if spec.shape != self.held[name].shape}
        arrays = self._read([name for name in weights if name not in changed], mesh)
        for name, table in self._read(list(changed), _own_mesh()).items():
            spec = changed[name]
            arrays[name] = everywhere(resized(np.asarray(table), spec, method), sharding_for(spec.axes, mesh))
        return arrays

    def _read(self, names: list[str], mesh: Mesh) -> Arrays:
        wanted: dict[str, Any] = {}
        for name, leaf in abstract({name: self.held[name] for name in names}, mesh, jnp.float32).items():
            wanted.setdefault(self._parts[name], {})[name] = leaf
        parts = self._run.checkpoints.restore(self.step, wanted) if wanted else {}
        return {name: array for part in parts.values() for name, array in part.items()}


def _own_mesh() -> Mesh:
    return build_mesh(MeshShape(), jax.local_devices()[:1])
