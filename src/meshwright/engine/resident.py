"""A model's weights, in the form and on the devices in which the engine holds them."""

import dataclasses
import functools
import threading
from collections.abc import Sequence

from jax.sharding import Mesh

from meshwright.engine.placement import Placement
from meshwright.io.terminal import working
from meshwright.models.decoder.adapters import Adapter, blueprint_with, loaded_with
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.forms import load_packed, packed
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import abstract, bytes_per_device, fill, named
from meshwright.parallel.sharding import Execution


class Copy:
    """On one mesh. It is read at first use, so that a bad prompt is refused at once, and programs compile meanwhile."""

    def __init__(self, model: DecoderModel, base: Decoder, adapters: Sequence[Adapter], execution: Execution) -> None:
        """`base` is the blueprint without the adapters."""
        self.execution = execution
        self._model = model
        self._base = base
        self._adapters = adapters
        self._blueprint = blueprint_with(base, adapters)
        self.shapes = fill(self._blueprint, abstract(named(self._blueprint), execution.mesh, execution.dtype))
        self._loaded: Decoder | None = None
        self._loading = threading.Lock()

    def load(self) -> Decoder:
        with self._loading, working("Loading", "the weights"):
            self._loaded = self._loaded or loaded_with(
                self._load_base(), self._blueprint, self._adapters, self.execution
            )
            return self._loaded

    def _load_base(self) -> Decoder:
        execution = self.execution
        if execution.native_products:
            return load_packed(self._model.weights, self._base, execution)
        return fill(self._base, self._model.load(named(self._base), execution.mesh, execution.dtype))


class Resident:
    def __init__(self, model: DecoderModel, placement: Placement, adapters: Sequence[Adapter] = ()) -> None:
        self._model = model
        self._placement = placement
        self._adapters = adapters
        self._copies: dict[Mesh, Copy] = {}

    @functools.cached_property
    def _base(self) -> Decoder:
        """The native kernels widen bfloat16 exactly, so what is stored in it stays so."""
        execution = self._placement.execution
        in_bfloat16 = self._model.weights.in_bfloat16() or execution.dtype == "bfloat16"  # This downloads the weights.
        blueprint = self._placement.blueprint
        return packed(blueprint, in_bfloat16) if execution.native_products else blueprint

    @functools.cached_property
    def blueprint(self) -> Decoder:
        return blueprint_with(self._base, self._adapters)

    @property
    def num_bytes(self) -> int:
        """On each device."""
        execution = self._placement.execution
        return bytes_per_device(named(self.blueprint), execution.mesh.shape, execution.dtype)

    def on(self, mesh: Mesh) -> Copy:
        if mesh not in self._copies:
            execution = dataclasses.replace(self._placement.execution, mesh=mesh)
            self._copies[mesh] = Copy(self._model, self._base, self._adapters, execution)
        return self._copies[mesh]
