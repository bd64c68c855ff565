"""Runs a trained model over examples, each exactly once, on any mesh."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.load import finetune_config
from meshwright.errors import InputError
from meshwright.io.terminal import counted, progress, say, warn
from meshwright.kernels import native
from meshwright.kernels.attention import trial
from meshwright.kernels.attention.bidirectional import choose_encoder_kernel
from meshwright.models.loader import Family, ModelLoader
from meshwright.nn.weights import Arrays
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware, find_hardware
from meshwright.parallel.feed import HostBatch, place, prefetched
from meshwright.parallel.mesh import MeshShape, build_mesh, parse_mesh
from meshwright.parallel.sharding import AttentionKernel, Axis, Execution


@dataclass(frozen=True)
class InferenceRequest:
    """What `eval`, `predict` or `generate` was asked, for a model that does not run on the engine."""

    loader: ModelLoader
    model: str | Path
    paths: Sequence[str]
    settings: Mapping[str, Any]
    dtype: str | None
    mesh: str | None
    platform: str | None
    cpu_devices: int | None
    join: bool = False  # Whether this process may be one of several hosts.

    @functools.cached_property
    def hardware(self) -> Hardware:
        return find_hardware(self.platform, self.cpu_devices, self.join)

    def config(self, family: type[Family], known_settings: Collection[str]) -> Any:
        """The settings, as a config of the family's recipe."""
        if others := [key for key in self.settings if key not in known_settings]:
            raise InputError(
                f"A trained model has no setting {others[0]!r}.", f"It takes: {', '.join(known_settings)}."
            )
        return finetune_config(self.model, ["none"], {}, self.settings, family.recipe)

    def open(self, family: type[Family], known_settings: Collection[str]) -> tuple[Family, Any]:
        config = self.config(family, known_settings)
        _ = self.execution  # A bad type or mesh is refused before anything is read.
        with hosts.together():
            return self.loader.open(family, self.model), config

    @functools.cached_property
    def execution(self) -> Execution:
        """By default each device has the whole model and a share of the batch."""
        hardware = self.hardware
        count = len(hardware.devices)
        shape = parse_mesh(self.mesh, count) if self.mesh else MeshShape(data=count)
        shape.check_splits()
        dtype = jnp.dtype(hardware.compute_dtype(self.dtype))
        return Execution(build_mesh(shape, hardware.devices), dtype, hardware.platform, "plain")

    def fastest_execution(
        self, head_dims: Collection[int], choose_kernel: Callable[..., AttentionKernel] = choose_encoder_kernel
    ) -> Execution:
        """With the kernels that an encoder with such heads can use. One host without a compiler decides for all."""
        hardware = self.hardware
        attention = choose_kernel(None, hardware, hardware.compute_dtype(self.dtype), head_dims)
        is_native = all(hosts.gather(native.in_use(hardware.platform)))
        fastest = dataclasses.replace(self.execution, attention=attention, native=is_native)
        return fastest if all(hosts.gather(trial.compiles(fastest, head_dims))) else self.execution

    def announce(self, data: str | None = None, notes: Iterable[str] = ()) -> None:
        if data:
            say("Data", data)
        for note in notes:
            warn(note)
        say("Devices", f"{self.hardware}; {MeshShape(**self.execution.mesh.shape)}; {self.execution.dtype}")


def require_finite(*outputs: np.ndarray) -> None:
    if not all(np.isfinite(each).all() for each in outputs):
        raise InputError("The model's output is not finite.", "Its weights are damaged; fetch or train them again.")


def batch_size_for(count: int, most_per_device: int, execution: Execution) -> int:
    shards = execution.mesh.size // execution.mesh.shape["model"]
    return shards * max(1, min(-(-count // shards), most_per_device))


def device_batches(
    read: Callable[[np.ndarray], HostBatch], count: int, batch_size: int, execution: Execution
) -> Iterator[Arrays]:
    """Copies of the last example fill the last batch."""

    def batch(start: int) -> Arrays:
        indices = np.minimum(np.arange(start, start + batch_size), count - 1)
        return place(read, indices, execution.sharding(Axis("batch", batch_size)))

    return prefetched(batch, range(0, count, batch_size))


def apply(
    function: Callable[[Any, Arrays], Arrays],
    model: Any,
    read: Callable[[np.ndarray], HostBatch],
    count: int,
    most_per_device: int,
    execution: Execution,
    noun: str,
) -> dict[str, np.ndarray]:
    """`function(model, read(indices))` for all `count` examples. Every host gets all of the result."""
    batch_size = batch_size_for(count, most_per_device, execution)
    run = jax.jit(function, out_shardings=execution.sharding())
    results = []
    with progress("Reading", count) as update, execution.precision():
        for batch in device_batches(read, count, batch_size, execution):
            results.append(jax.device_get(run(model, batch)))
            done = min(count, len(results) * batch_size)
            update(done, f"{done:,} of {counted(count, noun)}")
    return {name: np.concatenate([each[name] for each in results])[:count] for name in results[0]}
