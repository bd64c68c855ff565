"""Runs a trained model over examples, each exactly once, on any mesh."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import InputError
from meshwright.io.terminal import counted, progress
from meshwright.nn.weights import Arrays
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import prefetched
from meshwright.parallel.mesh import MeshShape, build_mesh, parse_mesh
from meshwright.parallel.sharding import Axis, Execution
from meshwright.training.task import HostBatch


def check_settings(settings: Mapping[str, Any], known: Collection[str]) -> None:
    if others := [key for key in settings if key not in known]:
        raise InputError(f"A trained model has no setting {others[0]!r}.", f"It takes: {', '.join(known)}.")


def execution_for(hardware: Hardware, dtype: str | None, mesh: str | None) -> tuple[Execution, str]:
    """By default each device has the whole model and a share of the batch. With words for people."""
    count, dtype = len(hardware.devices), dtype or hardware.fastest_dtype
    shape = parse_mesh(mesh, count) if mesh else MeshShape(data=count)
    execution = Execution(build_mesh(shape, hardware.devices), jnp.dtype(dtype), hardware.platform, "plain")
    return execution, f"{hardware}; {shape}; {dtype}"


def batch_size_for(count: int, most_a_device: int, execution: Execution) -> int:
    shards = execution.mesh.size // execution.mesh.shape["model"]
    return shards * max(1, min(-(-count // shards), most_a_device))


def placed(read: Callable[[np.ndarray], HostBatch], rows: np.ndarray, execution: Execution) -> Arrays:
    """A host reads only the rows that its own devices hold."""
    sharding = execution.sharding(Axis("batch", len(rows)))
    part = functools.cache(lambda start, stop: read(rows[start:stop]))
    (own,) = next(iter(sharding.addressable_devices_indices_map(rows.shape).values())) or (slice(None),)
    return {
        name: jax.make_array_from_callback(
            (len(rows), *each.shape[1:]),
            sharding,
            lambda index, name=name: part(index[0].start, index[0].stop)[name],  # type: ignore[misc]
        )
        for name, each in part(own.start, own.stop).items()
    }


def apply(
    function: Callable[[Any, Arrays], Arrays],
    model: Any,
    read: Callable[[np.ndarray], HostBatch],
    count: int,
    most_a_device: int,
    execution: Execution,
    noun: str,
) -> dict[str, np.ndarray]:
    """`function(model, read(rows))` for all `count` rows. Every host gets all of the result."""
    size, run = batch_size_for(count, most_a_device, execution), jax.jit(function, out_shardings=execution.sharding())

    def batch(start: int) -> Arrays:
        return placed(read, np.minimum(np.arange(start, start + size), count - 1), execution)  # The last row pads.

    results = []
    with progress("Reading", count) as update, execution.precision():
        for inputs in prefetched(batch, range(0, count, size)):
            results.append(jax.device_get(run(model, inputs)))
            done = min(count, len(results) * size)
            update(done, f"{done:,} of {counted(count, noun)}")
    return {name: np.concatenate([each[name] for each in results])[:count] for name in results[0]}
