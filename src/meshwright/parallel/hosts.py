"""Several processes as one job, over JAX's distributed runtime. With one process, all of this does nothing.

Whatever here takes all hosts must be called by all, in the same order, from the thread that runs the steps.
"""

import contextlib
import functools
import json
import os
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.variables import exported
from meshwright.parallel.cluster import Membership, find_membership, number
from meshwright.parallel.handshake import call_roll, differences, listening_address
from meshwright.parallel.pod import settings_to_work_alone

_JOIN_S = 300
_HANG_S = 900
_HEARTBEAT_S = 60
_joined: Membership | None = None


def join() -> None:
    """Before JAX starts. A program that has called `jax.distributed.initialize` itself is left as it is."""
    global _joined
    member = None if jax.distributed.is_initialized() else find_membership(os.environ, Machine())
    if member is None:
        return
    limit_s = number("--join-timeout", _JOIN_S)
    heartbeat_s = min(_HEARTBEAT_S, hang_limit_s())
    call_roll(member, limit_s)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the training loop.
    address = listening_address(member)
    jax.distributed.initialize(
        member.coordinator,
        member.num_hosts,
        member.host_id,
        member.gpus,
        cluster_detection_method="deactivate",
        initialization_timeout=limit_s,
        heartbeat_timeout_seconds=heartbeat_s,
        coordinator_bind_address=f"{f'[{address}]' if ':' in address else address}:{member.address[1]}",
    )
    _joined = member


def alone_unless_joined() -> contextlib.AbstractContextManager[None]:
    """Start JAX under this."""
    may_wait = not jax.distributed.is_initialized() and jax.config.values["jax_platforms"] != "cpu"
    return exported(settings_to_work_alone(os.environ, Machine()) if may_wait else {})


def hang_limit_s() -> int:
    return number("--hang-timeout", _HANG_S)


def count() -> int:
    return jax.process_count()


def host_id() -> int:
    """The number that users know this host by. On a TPU, JAX numbers its processes by where their chips lie."""
    return _joined.host_id if _joined else jax.process_index()


def is_leader() -> bool:
    """The one host that writes the run's files."""
    return host_id() == 0


def everywhere(value: Any, sharding: Sharding) -> jax.Array:
    """As `device_put`, which on several hosts runs a collective to compare their values."""
    array = np.asarray(value)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index or ()])


def collect(row: np.ndarray) -> jax.Array:
    """Every host's row, in order. The exchange is only queued, so the host goes on until it reads the result."""
    mesh, gather = _gathering()
    rows = np.broadcast_to(row, (count(), *row.shape))  # Of which this host's devices take only its own.
    return gather(everywhere(rows, NamedSharding(mesh, PartitionSpec("hosts"))))


@functools.cache
def _gathering() -> tuple[Mesh, Any]:
    devices = np.array(sorted(jax.devices(), key=lambda each: each.process_index)).reshape(count(), -1)
    mesh = Mesh(devices, ("hosts", "local"))
    return mesh, jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))


def gather(value: Any) -> list[Any]:
    """Every host's value, through JSON."""
    if count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(jax.device_get(collect(np.array(len(text), np.int32))).max())
    padded = text.ljust(1 << max(12, longest.bit_length()))  # Few sizes, so few compilations.
    return [json.loads(row.tobytes()) for row in jax.device_get(collect(np.frombuffer(padded, np.uint8)))]


def barrier() -> None:
    if count() > 1:
        jax.block_until_ready(collect(np.array(0, np.int32)))


def _own_name() -> str:
    return f"host {host_id()} ({platform.node()})"


def agree(facts: Mapping[str, Any]) -> None:
    names, each = zip(*gather([_own_name(), facts]), strict=True)
    if found := differences(each, names):
        raise InputError(f"The hosts differ: {'; '.join(found[:4])}.", "Give every host the same command and files.")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that fails on one host fails on all, with that host's name. It must hold no collective."""
    if count() == 1:
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    known = failure if isinstance(failure, MeshwrightError) else MeshwrightError(first_line(failure or Exception()))
    reports = gather(failure and [_own_name(), known.problem, known.fix, isinstance(failure, InputError)])
    if failure and (all(reports) or failure is not known):
        raise failure
    if report := next(filter(None, reports), None):
        name, problem, fix, is_input = report
        raise (InputError if is_input else MeshwrightError)(f"On {name}: {problem}", fix or "See that host's log.")
