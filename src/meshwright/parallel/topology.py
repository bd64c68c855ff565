"""Hardware to plan for, which need not be here: its figures, and for a TPU, devices for the real compiler.

This is the only module that uses `jax.experimental.topologies`.
"""

import math
import os
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax

from meshwright.errors import InputError, require_extra, suggest
from meshwright.parallel.devices import Hardware, peak_flops, published_flops

ANY_GPU = "GPU"


class Device(NamedTuple):
    """One JAX device, with the makers' figures."""

    kind: str
    gibibytes: float  # That a program may use: for a TPU the compiler's limit, for a GPU JAX's default 75%.
    memory_gb_per_s: float | None
    link_gb_per_s: float | None  # Outwards, over all its links.
    capability: str = ""


class _Tpu(NamedTuple):
    device: Device
    compiler_name: str
    counted_per_chip: int  # The number in a slice's name counts cores or chips.
    devices_per_chip: int
    dimensions: int
    most_chips: int


_TPUS = {
    "v2": _Tpu(Device("TPU v2", 7.48, 358, 124), "v2", 2, 2, 2, 256),
    "v3": _Tpu(Device("TPU v3", 15.48, 450, 164), "v3", 2, 2, 2, 1024),
    "v4": _Tpu(Device("TPU v4", 30.75, 1230, 300), "v4", 2, 1, 3, 4096),
    "v5e": _Tpu(Device("TPU v5 lite", 15.75, 820, 200), "v5e", 1, 1, 2, 256),
    "v5p": _Tpu(Device("TPU v5", 95.73, 2765, 600), "v5p", 2, 1, 3, 4096),
    "v6e": _Tpu(Device("TPU v6 lite", 31.24, 1640, 448), "v6e", 1, 1, 2, 256),
    "v7": _Tpu(Device("TPU7x", 94.74, 3700, 600), "tpu7x", 2, 2, 3, 4096),
}
_GPUS = {
    "t4": Device("Tesla T4", 0.75 * 14.6, 320, 16, "7.5"),
    "v100": Device("Tesla V100", 0.75 * 15.8, 900, 150, "7.0"),
    "l4": Device("NVIDIA L4", 0.75 * 22.0, 300, 32, "8.9"),
    "l40s": Device("NVIDIA L40S", 0.75 * 44.4, 864, 32, "8.9"),
    "rtx4090": Device("NVIDIA GeForce RTX 4090", 0.75 * 23.5, 1008, 32, "8.9"),
    "a100": Device("NVIDIA A100 40GB", 0.75 * 39.4, 1555, 300, "8.0"),
    "a100-80gb": Device("NVIDIA A100 80GB", 0.75 * 79.1, 2039, 300, "8.0"),
    "h100": Device("NVIDIA H100", 0.75 * 79.1, 3350, 450, "9.0"),
    "h200": Device("NVIDIA H200", 0.75 * 139.7, 4800, 450, "9.0"),
    "b200": Device("NVIDIA B200", 0.75 * 178.3, 8000, 900, "10.0"),
}
_OTHER_NAMES = {"v5litepod": "v5e", "7x": "v7", "v7x": "v7", "a100-40gb": "a100"}
_MOST_GPUS = 8192
_GIB_PER_NAMED_GB = 0.92  # The least that the GPUs above offer, for each gigabyte in their names, is about this.
# Without these, libtpu asks the cloud metadata server what machine this is.
_NO_METADATA_SERVER = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


@dataclass(frozen=True)
class Target:
    name: str
    device: Device
    num_devices: int
    tpu: _Tpu | None = None
    present: Hardware | None = None  # If it is this machine.

    @property
    def compiles(self) -> bool:
        return bool(self.tpu or self.present)

    def peak_flops(self, dtype: str) -> float | None:
        if self.present:
            return peak_flops(self.present, dtype)
        flops = published_flops(self.device.kind, dtype)
        return flops and flops * self.num_devices

    @property
    def devices_per_host(self) -> int:
        """A large slice has four chips on each host. GPUs are taken to come in eights."""
        if self.present:
            return self.num_devices
        is_one_host = self.num_devices <= 8 and not (self.tpu and self.tpu.dimensions == 3)
        most = 4 * self.tpu.devices_per_chip if self.tpu and not is_one_host else 8
        return min(self.num_devices, most)

    def described(self) -> Hardware:
        """Enough for arithmetic."""
        stand_in = SimpleNamespace(compute_capability=self.device.capability)
        return self.present or self._with((stand_in,) * self.num_devices)

    def for_compiler(self) -> Hardware:
        if self.present:
            return self.present
        if self.tpu is None:
            raise InputError(
                "XLA compiles for a GPU only where there is one.",
                "Leave out --compile. Or run it on that GPU's machine, without --on.",
            )
        require_extra("tpu", "libtpu")
        from jax.experimental import topologies

        os.environ.update(_NO_METADATA_SERVER, ALLOW_MULTIPLE_LIBTPU_LOAD="1")  # Compiling holds no chip.
        jax.config.update("jax_platforms", "cpu")
        tpu = self.tpu
        num_chips = self.num_devices // self.tpu.devices_per_chip
        # The two cores of a v4 or v5p chip act as one device, as they do on Cloud TPU.
        options: dict[str, Any] = (
            {"chip_config_name": "megacore"} if tpu.counted_per_chip > tpu.devices_per_chip else {}
        )
        options |= {"chips_per_host_bounds": (1, 1, 1)} if num_chips == 1 else {}
        name = f"{tpu.compiler_name}:{'x'.join(map(str, _sides(num_chips, tpu.dimensions)))}"
        return self._with(tuple(topologies.get_topology_desc(topology_name=name, platform="tpu", **options).devices))

    def _with(self, devices: tuple[Any, ...]) -> Hardware:
        return Hardware(devices, "tpu" if self.tpu else "gpu", self.device.kind, int(self.device.gibibytes * 2**30))


def _sides(num_chips: int, dimensions: int) -> list[int]:
    """As near a square or cube as powers of two come. One host's four chips lie flat."""
    doublings = num_chips.bit_length() - 1
    sides = [2 ** ((doublings + index) // dimensions) for index in range(dimensions)]
    return sides[::-1] if num_chips == 4 else sides


def this_machine(hardware: Hardware) -> Target:
    known = [*(tpu.device for tpu in _TPUS.values()), *_GPUS.values()]
    unknown = Device(hardware.kind, hardware.bytes_per_device / 2**30, None, None)
    device = next((each for each in known if each.kind == hardware.kind), unknown)
    return Target(f"this machine ({hardware})", device, len(hardware.devices), present=hardware)


def find_target(name: str) -> Target:
    """Reads `v3-8` or `v5litepod-16`, `h100` or `h100x8`, and `24gb` or `gpu-24gbx2`."""
    text = re.sub(r"^(tpu|nvidia)[ -]?", "", name.strip().lower().replace("_", "-"))
    if match := re.fullmatch(r"(v\d+[a-z]*|7x)-(\d{1,6})", text):
        family = _OTHER_NAMES.get(match[1], match[1])
        number = int(match[2])
        if tpu := _TPUS.get(family):
            chips = ([1] if family in ("v5e", "v6e", "v7") else []) + [
                2**each for each in range(2, int(math.log2(tpu.most_chips)) + 1)
            ]
            sizes = [each * tpu.counted_per_chip for each in chips]
            if number not in sizes:
                raise InputError(
                    f"There are no figures for a {name}.", f"Give {family} one of: {', '.join(map(str, sizes))}."
                )
            return Target(f"{family}-{number}", tpu.device, number // tpu.counted_per_chip * tpu.devices_per_chip, tpu)
    # The x of "rtx4090" is no multiplication.
    counted = re.fullmatch(r"(.*[^t ]) ?x ?(\d{1,5})", text) or re.fullmatch(r"(\d{1,5}) ?x ?(.*)", text)
    family, number_text = sorted(counted.groups(), key=str.isdigit) if counted else (text, "1")
    family = _OTHER_NAMES.get(family, family)
    count = int(number_text)
    if family in _GPUS and 1 <= count <= _MOST_GPUS:
        return Target(f"{family}x{count}", _GPUS[family], count)
    size = re.fullmatch(r"(?:.*[ -])?([1-9]\d{0,3}) ?gi?b?", family)
    if size and 1 <= count <= _MOST_GPUS:
        device = Device(ANY_GPU, 0.75 * _GIB_PER_NAMED_GB * int(size[1]), None, None, "8.0")
        return Target(f"gpu-{size[1]}gbx{count}", device, count)
    examples = [*(f"{each}-8" for each in _TPUS), *(f"{each}x8" for each in _GPUS)]
    fix = f"{suggest(text, examples)} Any other GPU goes by its memory, as in gpu-24gb."
    raise InputError(f"There is no hardware {name!r}.", fix)
