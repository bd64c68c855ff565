"""The engine on weights that are being trained. It holds them, and its cache, only while it generates."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from meshwright.engine.engine import Engine
from meshwright.engine.placement import copies_along_data
from meshwright.engine.programs import cache_bytes
from meshwright.engine.replicas import Replicas
from meshwright.engine.request import Delta, Request
from meshwright.engine.serving import Serving
from meshwright.engine.shapes import Shapes
from meshwright.kernels.attention.paged import PAGE_TOKENS
from meshwright.kernels.packed import pack_floats
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.model import Decoder
from meshwright.nn.linear import Linear, is_linear
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import Arrays, bytes_per_device, fill, named
from meshwright.parallel import hosts
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution
from meshwright.text.tokenizer import Tokenizer

_FEW_SEQUENCES = 4  # For no more than these, packing the weights costs more than it saves.


@dataclasses.dataclass(frozen=True)
class Workload:
    num_sequences: int
    longest: int  # A prompt with its reply, in tokens.

    def sizes(self, platform: str) -> tuple[int, int]:
        """The engine's batch, and the tokens of its cache."""
        max_batch = min(self.num_sequences, 4 * TUNING[platform].default_max_batch)
        return max_batch, max_batch * (self.longest + 2 * PAGE_TOKENS)

    def bytes_per_device(self, blueprint: Decoder, mesh: MeshShape, dtype: str, platform: str) -> int:
        """The cache, and on one CPU device the packed weights."""
        devices: Any = AbstractMesh(tuple(mesh.sizes.values()), tuple(mesh.sizes))
        shapes = Shapes.of(blueprint.config, platform, *self.sizes(platform))
        cache = cache_bytes(blueprint.config, shapes, Execution(devices, jnp.dtype(dtype), platform))
        packs = platform == "cpu" and mesh.num_devices == 1 and self.num_sequences > _FEW_SEQUENCES
        return cache + (bytes_per_device(named(blueprint), mesh.sizes, dtype) if packs else 0)


class LiveModel:
    def __init__(self, blueprint: Decoder, tokenizer: Tokenizer, workload: Workload) -> None:
        self._blueprint = blueprint
        self._tokenizer = tokenizer
        self._workload = workload
        self._copies: dict[Mesh, Decoder] = {}
        self._engine: Serving | None = None

    def complete(self, requests: Sequence[Request], weights: Arrays, execution: Execution) -> list[Delta]:
        """Every call starts with an empty cache, so its replies depend on nothing but its arguments."""
        model = self._for_engine(weights, execution)
        meshes = copies_along_data(execution.mesh) if self._is_large else (execution.mesh,)
        self._copies = {mesh: model if len(meshes) == 1 else _moved(model, mesh) for mesh in meshes}
        self._engine = self._engine or self._new_engine(execution)
        try:
            return list(self._engine.complete(requests))
        finally:  # The next training step reuses the weights' memory.
            self._copies = {}
            for engine in self._engine.replicas:
                engine.unload()

    @property
    def _is_large(self) -> bool:
        return self._workload.num_sequences > _FEW_SEQUENCES

    def _new_engine(self, execution: Execution) -> Serving:
        def on(mesh: Mesh) -> Engine:
            shapes = jax.tree.map(_shape_of, self._copies[mesh])
            sizes = self._workload.sizes(execution.platform)
            own = dataclasses.replace(execution, mesh=mesh)
            return Engine(shapes, lambda: self._copies[mesh], self._tokenizer, own, *sizes)

        engines = list(map(on, self._copies))
        return Replicas(engines) if len(engines) > 1 else engines[0]

    def _for_engine(self, weights: Arrays, execution: Execution) -> Decoder:
        model = self._unstacked(fill(self._blueprint, weights), execution)
        if not (self._is_large and execution.native_products and execution.dtype == jnp.float32) or model.stacks:
            return model
        return dataclasses.replace(
            model,
            embedding=_packed(model.embedding),
            head_weight=None if model.head_weight is None else _packed(model.head_weight),
            blocks=jax.tree.map(_packed_layer, model.blocks, is_leaf=is_linear),
        )

    def _unstacked(self, model: Decoder, execution: Execution) -> Decoder:
        """Stacked layers are taken apart, in the compute type, unless the devices have no room for that copy."""
        if not (model.stacks and self._has_room_to_unstack(execution)):
            return model
        return dataclasses.replace(model, blocks=self._separator(model, jnp.dtype(execution.dtype)), stacks=())

    def _has_room_to_unstack(self, execution: Execution) -> bool:
        if self._engine:  # Its programs are compiled for the first answer.
            return self._has_room
        specs = {name: spec for name, spec in named(self._blueprint).items() if spec.stacked}
        memory = execution.mesh.local_devices[0].memory_stats() or {}
        free = memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0)
        self._has_room: bool = all(
            hosts.gather(1.5 * bytes_per_device(specs, execution.mesh.shape, execution.dtype) < free)
        )
        return self._has_room

    @functools.cached_property
    def _separator(self) -> Any:
        def separate_blocks(model: Decoder, dtype: Any) -> Any:
            def cast(spec: Any, array: jax.Array) -> jax.Array:
                return array.astype(dtype) if spec.stacked and spec.is_matrix and spec.dtype is None else array

            return jax.tree.map(cast, self._blueprint, model).unstacked().blocks

        return jax.jit(separate_blocks, static_argnums=1)


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _moved(model: Decoder, mesh: Mesh) -> Decoder:
    """To a part of its mesh, whose devices hold their shards already."""
    return jax.device_put(model, jax.tree.map(lambda each: NamedSharding(mesh, each.sharding.spec), model))


@jax.jit
def _packed(matrix: jax.Array) -> Any:
    """`matrix` is outputs first."""
    return Matrix(pack_floats(matrix), None, (matrix.shape[-2], matrix.shape[-1]), bits=32, packed=True)


@jax.jit
def _merged_and_packed(layer: Linear) -> Matrix:
    return _packed(layer.merged().mT)


def _packed_layer(part: Any) -> Any:
    """With its adapter merged in. A quantised layer stays as it is."""
    if not is_linear(part) or part.stays_plain or isinstance(part.weight, Matrix) or part.int8_scale is not None:
        return part
    return dataclasses.replace(part, weight=_merged_and_packed(part), lora_a=None, lora_b=None)
