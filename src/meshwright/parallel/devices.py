"""Finds the devices, refuses to fall back to the CPU in silence, and knows what each can hold and do."""

import collections
import contextlib
import functools
import logging
import os
import re
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError, MeshwrightError, first_line, suggest
from meshwright.io.cache import cache_folder, trim
from meshwright.io.terminal import counted, log, memory_size
from meshwright.parallel import hosts

_ACCELERATORS = ("gpu", "tpu")
_TPU_FLOAT32_PASSES = 6  # Of bfloat16 products, for one exact product in float32.
# Dense bfloat16 TFLOP/s of one JAX device, as the makers publish them. The first match counts.
_TPU_TFLOPS = {
    "TPU v2": 22.5,
    "TPU v3": 61.5,
    "TPU v4$": 275,
    "TPU v5 ?(lite|e)": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "TPU7x": 1153,
}
# In bfloat16, and in float32 without tensor cores. The last two have none for bfloat16 either.
_GPU_TFLOPS = {
    "G?B200": (2250, 75),
    "H100 PCIe": (756, 51),
    "H[12]00 NVL": (835, 60),
    "G?H[12]00": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "RTX 4090(?! Laptop)": (165, 82.6),
    "V100": (15.7, 15.7),
    "T4": (8.1, 8.1),
}


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Any, ...]
    platform: str
    kind: str
    bytes_per_device: int

    @property
    def generation(self) -> float:
        """A TPU's version, or an NVIDIA GPU's compute capability."""
        text = self.kind if self.platform == "tpu" else str(getattr(self.devices[0], "compute_capability", ""))
        match = re.search(r"\d+(\.\d+)?" if self.platform == "tpu" else r"^\d+\.\d+", text)
        return float(match[0]) if match else 0.0

    @property
    def num_hosts(self) -> int:
        return len({getattr(each, "process_index", 0) for each in self.devices})

    def local(self) -> "Hardware":
        """This host's part."""
        own = tuple(each for each in self.devices if each.process_index == jax.process_index())
        return Hardware(own, self.platform, self.kind, self.bytes_per_device)

    @property
    def fastest_dtype(self) -> str:
        return "bfloat16" if self.platform == "tpu" or (self.platform == "gpu" and self.generation >= 8) else "float32"

    def compute_dtype(self, wanted: str | None) -> str:
        dtype = (wanted or self.fastest_dtype).lower()
        if dtype not in ("float32", "bfloat16"):
            raise InputError(f"A model cannot compute in {dtype!r}.", suggest(dtype, ["float32", "bfloat16"]))
        return dtype

    def __str__(self) -> str:
        kind = "CPU" if self.platform == "cpu" else self.kind
        each = " each" if len(self.devices) > 1 else ""
        spread = f", on {self.num_hosts} hosts" if self.num_hosts > 1 else ""
        return f"{counted(len(self.devices), f'{kind} device')} with {memory_size(self.bytes_per_device)}{each}{spread}"


def find_hardware(platform: str | None = None, cpu_devices: int | None = None, join: bool = False) -> Hardware:
    """Starts JAX on `platform`, by default the best one present. With `join`, together with any other hosts."""
    platform = platform and {"cuda": "gpu"}.get(platform.lower(), platform.lower())
    if platform not in (None, "cpu", *_ACCELERATORS):
        raise InputError(f"There is no platform {platform!r}.", suggest(str(platform), ["cpu", *_ACCELERATORS]))
    if cpu_devices is not None:
        if platform not in (None, "cpu") or not 1 <= cpu_devices <= 1024:
            raise InputError("--cpu-devices simulates 1 to 1,024 devices on the CPU.", "Use it without --platform.")
        platform = "cpu"
        with contextlib.suppress(RuntimeError):  # JAX has started already; the count is checked below.
            simulate_devices(cpu_devices)
    if platform == "cpu":
        use_cpu_only()
    if join:
        hosts.join()
    try:
        with hosts.alone_unless_joined():
            devices = jax.devices(platform)
    except RuntimeError as error:
        raise InputError(
            f"JAX finds no {(platform or 'device').upper()} here: {first_line(error)}", _install_advice(platform)
        ) from error
    found = devices[0].platform
    _use_compile_cache(found, hosts.count())
    if (
        found == "cpu"
        and platform is None
        and not jax.config.values["jax_platforms"]
        and (unused := _attached_accelerator())
    ):
        raise MeshwrightError(
            f"This machine has a {unused.upper()}, but JAX found only the CPU.", _install_advice(unused)
        )
    local = jax.local_devices(backend=found)
    if cpu_devices is not None:
        if len(local) < cpu_devices:
            raise InputError(
                f"JAX has already started in this process, with {counted(len(local), 'CPU device')}.",
                "Ask for cpu_devices before anything else uses JAX.",
            )
        local = local[:cpu_devices]
    limit = (local[0].memory_stats() or {}).get("bytes_limit") or _host_bytes() // len(local)
    if not join or hosts.count() == 1:
        return Hardware(tuple(local), found, local[0].device_kind, limit)
    if not hosts.is_leader():
        log.setLevel(logging.ERROR)
    counts = collections.Counter(each.process_index for each in devices)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"host {host} has {count}" for host, count in sorted(counts.items()))
        raise InputError(f"The hosts differ in their devices: {listed}.", "Give every host the same number.")
    # Every host must choose the same layout. Simulated hosts share their machine's memory.
    machines, limits = zip(*hosts.gather([socket.gethostname(), limit]), strict=True)
    sharing = max(collections.Counter(machines).values()) if found == "cpu" else 1
    return Hardware(tuple(devices), found, local[0].device_kind, min(limits) // sharing)


def _install_advice(platform: str | None) -> str:
    extra = "tpu" if platform == "tpu" else "cuda" if Machine().runs_cuda_13 else "cuda12"
    install = f'pip install ".[{extra}]"'
    return f"`meshwright doctor` says why. Most often, in Meshwright's folder: {install}. Or pass --platform cpu."


def _attached_accelerator(root: Path = Path("/")) -> str | None:
    found = Machine(root).accelerator
    return None if found == "gpu" and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else found


def simulate_devices(count: int) -> None:
    """Gives JAX, which must not have started, `count` CPU devices and enough threads for them.

    They share one pool, by default of a thread a device. Each can hold five threads in collectives that wait for the
    others, and XLA aborts when those have none left to run on.
    """
    if jax.config.values["jax_num_cpu_devices"] != count:
        jax.config.update("jax_num_cpu_devices", count)
        if count > 1:
            os.environ.setdefault("PJRT_NPROC", str(max(5 * count, os.cpu_count() or 1)))


def use_cpu_only() -> None:
    """Or JAX would claim the accelerators as it starts."""
    jax.config.update("jax_platforms", "cpu")


def _host_bytes() -> int:
    """All of the memory, not what is free now: the same command must choose the same layout again."""
    limits = [psutil.virtual_memory().total]
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(container).read_text()))
    return int(0.85 * min(limits))


def _use_compile_cache(platform: str, num_hosts: int) -> None:
    # Only JAX's first process writes the cache. GPU hosts tune their kernels together, so if that one found a program
    # in a cache that the others do not share, they would wait for it for a day.
    may_hang = platform == "gpu" and num_hosts > 1
    if jax.config.values["jax_compilation_cache_dir"] is None and not may_hang:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)  # Short ones add up.
    trim()


def published_flops(kind: str, dtype: str) -> float | None:
    for pattern, teraflops in _TPU_TFLOPS.items():
        if re.search(pattern, kind):
            return teraflops * 1e12 / (_TPU_FLOAT32_PASSES if dtype == "float32" else 1)
    for pattern, (in_bfloat16, in_float32) in _GPU_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", kind):
            return (in_float32 if dtype == "float32" else in_bfloat16) * 1e12
    return None


def peak_flops(hardware: Hardware, dtype: str) -> float:
    """Of all devices together: the published figure where there is one, or else a measured matmul's."""
    if flops := published_flops(hardware.kind, dtype):
        return flops * len(hardware.devices)
    # Simulated devices share the same cores.
    return measure_matmul_flops(hardware, dtype) * (1 if hardware.platform == "cpu" else len(hardware.devices))


@functools.cache
def measure_matmul_flops(hardware: Hardware, dtype: str) -> float:
    size = 2048 if hardware.platform == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype, device=jax.local_devices(backend=hardware.platform)[0])
    product = functools.partial(jnp.matmul, precision="highest" if dtype == "float32" else None)
    multiply = functools.partial(jax.jit(product), matrix, matrix)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 7 and sum(times) < 0.25):
        start = time.perf_counter()
        multiply().block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
