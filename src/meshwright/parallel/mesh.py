"""The mesh: how devices divide between data, FSDP, expert, context and tensor parallelism."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import AxisType, Mesh

from meshwright.errors import InputError, suggest

_SHORTEST_SPLIT = 2048  # Unless asked to, we leave a device at least this many tokens of a sequence.


class MeshShape(NamedTuple):
    """Devices along each axis."""

    data: int = 1
    fsdp: int = 1
    model: int = 1
    expert: int = 1
    context: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh's axes. `model` is last, so that it gets the nearest neighbours."""
        optional = {name: size for name, size in (("expert", self.expert), ("context", self.context)) if size > 1}
        return {"data": self.data, "fsdp": self.fsdp, **optional, "model": self.model}

    @property
    def num_devices(self) -> int:
        return math.prod(self)

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp * self.expert

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def check_splits(self, num_experts: int = 0, seq_len: int = 0) -> None:
        """`seq_len` is that of a language model's training. No other work has sequences to split."""
        if self.expert > 1 and (not num_experts or num_experts % self.expert):
            most = math.gcd(num_experts or 1, self.expert)
            working = self._replace(expert=most, fsdp=self.fsdp * self.expert // most)
            raise InputError(
                f"The mesh {self} splits experts {self.expert} ways, and this model has {num_experts or 'none'}.",
                f"Give expert a size that divides their number, as in --mesh {working}."
                if num_experts
                else "Use fsdp in place of expert.",
            )
        if self.context > 1 and not seq_len:
            raise InputError(
                f"The mesh {self} has a context axis, which is only for training language models.",
                "Use model or fsdp in its place.",
            )
        if seq_len % self.context:
            raise InputError(
                f"The mesh {self} splits sequences {self.context} ways, and they have {seq_len:,} tokens.",
                f"Give a --seq-len that is a multiple of {self.context}.",
            )


def parse_mesh(text: str, num_devices: int, planned_for: str | None = None) -> MeshShape:
    """Reads `data=2,fsdp=2,model=2`. An axis left out is 1; one axis may be -1, for the rest.

    `planned_for` names the devices, where they are not this machine's.
    """
    sizes: dict[str, int] = {}
    for part in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split():
        name, _, size = part.partition("=")
        if name not in MeshShape._fields:
            raise InputError(f"The mesh {text!r} has no axis {name!r}.", suggest(name, MeshShape._fields))
        if name in sizes or not re.fullmatch(r"[1-9]\d{0,6}|-1", size):
            raise InputError(
                f"The mesh {text!r} should give {name!r} one positive size.",
                f"Write it as in --mesh fsdp={num_devices}.",
            )
        sizes[name] = int(size)
    rest = [name for name, size in sizes.items() if size == -1]
    if len(rest) > 1:
        raise InputError(f"The mesh {text!r} has more than one -1.", "Give all axes but one a size.")
    if rest:
        sizes[rest[0]] = max(1, num_devices // -math.prod(sizes.values()))
    shape = MeshShape(**sizes)
    if shape.num_devices != num_devices and planned_for:
        raise InputError(
            f"The mesh {text} needs {shape.num_devices} devices, and {planned_for} has {num_devices}.",
            f"Give a --mesh whose sizes multiply to {num_devices}, such as fsdp={num_devices}.",
        )
    if shape.num_devices != num_devices:
        raise InputError(
            f"The mesh {text} needs {shape.num_devices} devices, and this machine has {num_devices}.",
            f"Make the sizes multiply to {num_devices}, leave --mesh out to have one chosen, "
            f"or simulate the mesh with --cpu-devices {shape.num_devices}.",
        )
    return shape


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def all_shapes(num_devices: int, num_experts: int = 0, seq_len: int = 0) -> list[MeshShape]:
    """Every mesh of these devices that is worth choosing, the one that communicates least first."""
    return [
        MeshShape(num_devices // (model * context * expert * fsdp), fsdp, model, expert, context)
        for model in divisors(num_devices)
        for context in divisors(math.gcd(num_devices // model, seq_len or 1))
        if context == 1 or seq_len // context >= _SHORTEST_SPLIT
        for expert in divisors(math.gcd(num_devices // (model * context), num_experts or 1))
        for fsdp in divisors(num_devices // (model * context * expert))
    ]


def build_mesh(shape: MeshShape, devices: Sequence[Any]) -> Mesh:
    """Slices, and GPUs' hosts, are joined by slower links. `data` crosses those, then `fsdp`, and `model` last."""
    from jax.experimental import mesh_utils

    left = len({getattr(each, "slice_index", 0) for each in devices})
    across = []
    sizes = shape.sizes
    for size in sizes.values():
        across.append(math.gcd(size, left))
        left //= across[-1]
    within = [size // count for size, count in zip(sizes.values(), across, strict=True)]
    if math.prod(across) == 1:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
