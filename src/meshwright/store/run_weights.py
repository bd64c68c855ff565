"""The weights that a run offers for use, read from one of its checkpoints onto any mesh."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.nn.weights import Arrays, Weights, abstract, layer_names, layer_places
from meshwright.parallel.sharding import sharding_for
from meshwright.store.location import Location
from meshwright.store.weight_source import WeightSource, one_device_mesh


class RunWeights(WeightSource):
    def __init__(self, location: Location, held: Weights, probe_weight: str, buffers: Collection[str] = ()) -> None:
        """`held` is the model as the run holds it. `probe_weight` is a small weight that any step of training moves."""
        self.run = location.run
        self.config, self.origin = location.record
        self.step, self.reference = location.checkpoint()
        self.stacked = any(spec.stacked for spec in held.values())
        self._held = held
        self._probe_weight = probe_weight
        self._buffers = buffers

    def fingerprint(self) -> str:
        return hashlib.sha256(self._read_probe_weight().tobytes()).hexdigest()

    def _read_probe_weight(self) -> np.ndarray:
        arrays = self.read({self._probe_weight: self._held[self._probe_weight]}, one_device_mesh())
        return jax.device_get(arrays[self._probe_weight])

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        return self.read(weights, mesh, dtype)

    def read(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32, moment: str | None = None) -> Arrays:
        """The weights, or their optimiser's `moment`; restacked or unstacked if the run holds them the other way."""
        places = layer_places(self._held)
        pieces = {
            name: [(name, None)] if name in self._held else [places[each] for each in layer_names(name, spec)]
            for name, spec in weights.items()
        }
        held = self._restore(
            {name: self._held[name] for each in pieces.values() for name, _ in each}, mesh, dtype, moment
        )
        arrays = {}
        for name, spec in weights.items():
            parts = [held[each] if index is None else held[each][index] for each, index in pieces[name]]
            array = jnp.stack(parts) if spec.stacked and name not in held else parts[0]
            arrays[name] = jax.device_put(array, sharding_for(spec.axes, mesh))
        return arrays

    def _restore(self, weights: Weights, mesh: Mesh, dtype: DTypeLike, moment: str | None) -> Arrays:
        prefix = f"{moment}." if moment else ""
        wanted: dict[str, Any] = {}
        for name, leaf in abstract(weights, mesh, dtype).items():
            wanted.setdefault("optimizer" if moment else self._part_of(name), {})[prefix + name] = leaf
        parts = self.run.checkpoints.restore(self.step, wanted) if wanted else {}
        return {name.removeprefix(prefix): array for part in parts.values() for name, array in part.items()}

    def earlier_endings(self) -> list[str]:
        kept = self.run.checkpoints.steps()
        return [
            str(self.run.location / "checkpoints" / str(each)) for each in self.run.earlier_endings() if each in kept
        ]

    def checked_base(self, open_base: Callable[[str], WeightSource]) -> WeightSource:
        """A LoRA run may hold its adapters alone, and name the model that they belong to."""
        path = str(self.config.model.path)
        problem = f"The adapters of {self.run.location} belong to {path}"
        fix = f"Put the original back, or point model.path in {self.run.config_file} at a copy of it."
        if Path(path).is_absolute() and not Path(path).exists():
            raise InputError(f"{problem}, which is gone.", fix)
        base = open_base(path)
        endings = base.earlier_endings() if isinstance(base, RunWeights) else []  # It may have been extended since.
        for candidate in itertools.chain([base], map(open_base, endings)):
            if candidate.fingerprint() == self.origin["model"]:
                return candidate
        raise InputError(f"{problem}, whose weights have changed.", fix)

    def _part_of(self, name: str) -> str:
        if self.config.optimizer.average_decay:
            return "average"
        return "buffers" if name in self._buffers else "weights"


class MergedWeights(RunWeights):
    """Of a LoRA run that holds its base too. Each layer comes with its adapter added in."""

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        lora = self.config.lora  # type: ignore[union-attr]
        layers = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        adapted = [layer for layer in layers if f"{layer}.lora_a" in self._held]
        factors = [f"{layer}.{factor}" for layer in adapted for factor in ("lora_a", "lora_b")]
        arrays = self._unmerged({**weights, **{name: self._held[name] for name in factors}}, mesh)
        for layer in adapted:
            base = arrays[f"{layer}.weight"]
            change = jnp.tensordot(arrays.pop(f"{layer}.lora_a"), arrays.pop(f"{layer}.lora_b"), 1, precision="highest")
            arrays[f"{layer}.weight"] = jax.device_put(base + change * ((lora.alpha or 0) / lora.rank), base.sharding)
        return {name: array.astype(dtype) for name, array in arrays.items()}

    def _unmerged(self, weights: Weights, mesh: Mesh) -> Arrays:
        return self.read(weights, mesh)


class AdapterWeights(MergedWeights):
    """Of a LoRA run that holds only what it trained."""

    def __init__(
        self, location: Location, held: Weights, probe_weight: str, open_base: Callable[[str], WeightSource]
    ) -> None:
        super().__init__(location, held, probe_weight)
        self._open_base = open_base

    @functools.cached_property
    def base(self) -> WeightSource:
        return self.checked_base(self._open_base)

    def _unmerged(self, weights: Weights, mesh: Mesh) -> Arrays:
        own = {name: spec for name, spec in weights.items() if name in self._held}
        rest = {name: spec for name, spec in weights.items() if name not in own}
        return self.base.load(rest, mesh) | self.read(own, mesh)
