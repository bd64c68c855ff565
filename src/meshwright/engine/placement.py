"""Where a model that is in use lives: its mesh, the form of its weights, and the room for its cache."""

import bisect
import dataclasses
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax.sharding import Mesh

from meshwright.engine.paged_kernel import fitting_kernel, works
from meshwright.engine.programs import cache_bytes
from meshwright.engine.shapes import Shapes
from meshwright.errors import InputError
from meshwright.io.terminal import memory_size
from meshwright.kernels import native
from meshwright.kernels.attention.paged import PAGE_TOKENS
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import bytes_per_device, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, all_shapes, build_mesh, parse_mesh
from meshwright.parallel.sharding import Execution

_BITS = {None: None, "int8": 8, "int4": 4}
_MOST_CACHE_TOKENS = 2**26  # Where all layers have windows, more pages cost the devices nothing, but the host does pay.


@dataclass(frozen=True)
class Placement:
    hardware: Hardware
    blueprint: Decoder
    execution: Execution
    weight_bytes: int  # On each device.
    description: str
    copies: tuple[Mesh, ...]  # Along the `data` axis, the mesh of each copy. `execution` has the first.
    draft: "Placement | None" = None  # Of a draft model, which shares the devices.

    @classmethod
    def choose(
        cls, config: DecoderConfig, hardware: Hardware, mesh: str | None, dtype: str | None, quantize: str | None
    ) -> Self:
        """Without a mesh: one device if the weights leave room there, or else all, by tensor parallelism."""
        dtype = hardware.compute_dtype(dtype)
        quantize = quantize and quantize.lower()
        if quantize not in _BITS:
            raise InputError(f"Weights cannot be quantised to {quantize!r}.", "Use --quantize int8 or int4.")
        blueprint = Decoder.blueprint(config).for_generating(_BITS[quantize])
        num_devices = len(hardware.devices)
        limit = hardware.bytes_per_device
        unasked = [MeshShape(), *reversed(all_shapes(num_devices, config.num_experts))]
        shapes = [parse_mesh(mesh, num_devices)] if mesh else unasked
        shapes[0].check_splits(config.num_experts)
        weights = named(blueprint)
        sizes = {shape: bytes_per_device(weights, shape.sizes, dtype) for shape in shapes}
        fitting = [shape for share in (0.6, 0.9) for shape in shapes if mesh or sizes[shape] <= share * limit]
        if not fitting:
            raise InputError(
                f"The weights take {memory_size(min(sizes.values()))} a device in {quantize or dtype}, "
                f"and there is room for {memory_size(limit)}.",
                "Use --dtype bfloat16, --quantize int8 or int4, a smaller model, or more devices.",
            )
        shape = fitting[0]
        devices = build_mesh(shape, hardware.devices[: shape.num_devices])
        copies = copies_along_data(devices)
        execution = Execution(copies[0], jnp.dtype(dtype), hardware.platform, native=native.in_use(hardware.platform))
        execution = dataclasses.replace(
            execution, paged_attention=fitting_kernel(config, execution, hardware.generation)
        )
        description = f"{hardware}; {shape}; {dtype}{f' on {quantize} weights' if quantize else ''}"
        return cls(hardware, blueprint, execution, sizes[shape], description, copies)

    def beside(self, draft: DecoderConfig, quantize: str | None) -> Self:
        """With a draft model, on the same mesh."""
        blueprint = Decoder.blueprint(draft).for_generating(_BITS[quantize and quantize.lower()])
        execution = self.execution
        MeshShape(**execution.mesh.shape).check_splits(draft.num_experts)
        execution = dataclasses.replace(
            execution, paged_attention=fitting_kernel(draft, execution, self.hardware.generation)
        )
        size = bytes_per_device(named(blueprint), execution.mesh.shape, execution.dtype)
        placement = dataclasses.replace(self, blueprint=blueprint, execution=execution, weight_bytes=size)
        return dataclasses.replace(self.holding_too(size), draft=placement.tried(on_all_hosts=False))

    def holding_too(self, num_bytes: int) -> Self:
        total = self.weight_bytes + num_bytes
        if total > self.hardware.bytes_per_device:
            raise InputError(
                f"With adapters and any draft model, the weights take {memory_size(total)} a device, "
                f"and there is room for {memory_size(self.hardware.bytes_per_device)}.",
                "Leave some out, or use --quantize int8 or more devices.",
            )
        return dataclasses.replace(self, weight_bytes=total)

    def tried(self, on_all_hosts: bool) -> Self:
        """With the plain kernels, if a host lacks the fast ones or they fail there."""
        execution = self.execution
        is_fast = execution.native or (execution.paged_attention != "loop" and works(self.blueprint.config, execution))
        if all(hosts.gather(is_fast)) if on_all_hosts else is_fast:
            return self
        return dataclasses.replace(self, execution=dataclasses.replace(execution, native=False, paged_attention="loop"))

    @property
    def default_max_batch(self) -> int:
        """Fewer than usual where recurrent states alone would take half of the cache's room."""
        max_batch = TUNING[self.hardware.platform].default_max_batch
        is_recurrent = self.blueprint.config.is_recurrent
        while is_recurrent and max_batch > 1 and self.cache_bytes(max_batch, PAGE_TOKENS) > self._cache_room / 2:
            max_batch //= 2
        return max_batch

    def cache_bytes(self, max_batch: int, cache_tokens: int) -> int:
        """On each device. Windows and recurrent states grow with the batch, and not with the tokens."""
        config = self.blueprint.config
        own = cache_bytes(config, Shapes.of(config, self.hardware.platform, max_batch, cache_tokens), self.execution)
        return own + (self.draft.cache_bytes(max_batch, cache_tokens) if self.draft else 0)

    def _tokens_within(self, num_bytes: float, max_batch: int) -> int:
        sizes = range(PAGE_TOKENS, _MOST_CACHE_TOKENS + 1, PAGE_TOKENS)
        return sizes[max(0, bisect.bisect(sizes, num_bytes, key=lambda each: self.cache_bytes(max_batch, each)) - 1)]

    def most_cache_tokens(self, max_batch: int) -> int:
        return self._tokens_within(self._cache_room, max_batch)

    def check_states_fit(self, max_batch: int) -> None:
        """Each sequence of a model with recurrent layers has a state, however short it is."""
        needed = self.cache_bytes(max_batch, PAGE_TOKENS)
        if self.blueprint.config.is_recurrent and needed > self._cache_room:
            raise InputError(
                f"The recurrent states of {max_batch} sequences take {memory_size(needed)}, "
                f"and there is room for {memory_size(max(0, int(self._cache_room)))}.",
                f"Give --max-batch {self.default_max_batch}, or make room with --quantize int8 or more devices.",
            )

    @property
    def _cache_room(self) -> float:
        """Leaves a quarter of the free memory for a step's own work."""
        return 0.75 * (self.hardware.bytes_per_device - self.weight_bytes)

    def default_cache_tokens(self, max_batch: int) -> int:
        """A whole context for every sequence, within the platform's budget; but at least one context if that fits."""
        context = self.blueprint.config.max_positions
        in_budget = self._tokens_within(TUNING[self.hardware.platform].default_cache_bytes, max_batch)
        return min(max_batch * context, max(context, in_budget), self.most_cache_tokens(max_batch))


def copies_along_data(mesh: Mesh) -> tuple[Mesh, ...]:
    """The mesh of each copy of a model. Several hosts must take every step together, and so hold one."""
    if len({device.process_index for device in mesh.devices.flat}) > 1:
        return (mesh,)
    return tuple(Mesh(devices[None], mesh.axis_names, axis_types=mesh.axis_types) for devices in mesh.devices)
