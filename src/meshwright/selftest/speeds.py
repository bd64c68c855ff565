"""Times a matmul, a collective and a training step on these devices."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.io.terminal import abbreviated, memory_size, per_second
from meshwright.parallel.devices import Hardware, measure_matmul_flops, peak_flops, published_flops
from meshwright.selftest import steps
from meshwright.training.planner import Planner

_ROUNDS = 5
_REDUCED_VALUES = 2**24
# Large enough to keep a device busy, and small enough for the smallest.
_ON_ACCELERATORS = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_hidden_layers": 4}
_ON_CPUS = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2}


def _median_s(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _matmul(hardware: Hardware) -> str:
    dtype = hardware.fastest_dtype
    flops = measure_matmul_flops(hardware, dtype)
    peak = published_flops(hardware.kind, dtype)
    share = f", {flops / peak:.0%} of its published peak" if peak else ""
    return f"{flops / 1e12:.3g} TFLOP/s on one device in {dtype}{share}"


def _all_reduce(hardware: Hardware) -> str:
    count = len(hardware.devices)
    if count == 1:
        return "not timed, as there is one device"
    mesh = Mesh(np.array(hardware.devices), ("devices",))
    rows = jnp.ones((count, _REDUCED_VALUES), jnp.float32, device=NamedSharding(mesh, PartitionSpec("devices")))
    total = jax.jit(lambda each: each.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    if not (np.asarray(total(rows)) == count).all():
        raise ArithmeticError(f"the ones of {count} devices do not add up to {count}")
    seconds = _median_s(lambda: total(rows))
    size = 4 * _REDUCED_VALUES
    sent = 2 * size * (count - 1) / count  # By each device, in a ring.
    return (
        f"{memory_size(size)} over {count} devices in {seconds * 1e3:.3g} ms: {sent / seconds / 1e9:.3g} GB/s a device"
    )


def _training_step(hardware: Hardware) -> str:
    on_cpu = hardware.platform == "cpu"
    seq_len = 256 if on_cpu else 2048
    batch_size = 4 * len(hardware.devices)
    architecture = steps.LLAMA | (_ON_CPUS if on_cpu else _ON_ACCELERATORS)
    settings = {"batch_size": batch_size, "data.seq_len": seq_len, "compute.scan": not on_cpu}
    task = steps.from_preset("decoder-tiny", {"model.architecture": architecture}, settings)
    planner = Planner(task, hardware)
    compiled = planner.compile()
    state, *inputs = steps.random_inputs(compiled.program)

    def step() -> Any:
        nonlocal state
        state, metrics = compiled.executable(state, *inputs)
        return metrics

    examples = batch_size / _median_s(step)
    share = examples * task.flops_per_example / peak_flops(hardware, planner.dtype)
    speed = f"{per_second(examples * seq_len)} tokens/s"
    if hardware.platform != "cpu":  # A CPU's peak is itself a timing, which other work disturbs.
        speed += f", {share:.0%} of peak"
    return f"{speed}: a Llama of {abbreviated(task.num_parameters)} parameters, {planner.attention} attention"


SPEEDS: dict[str, Callable[[Hardware], str]] = {
    "matmul speed": _matmul,
    "all-reduce speed": _all_reduce,
    "training speed": _training_step,
}
