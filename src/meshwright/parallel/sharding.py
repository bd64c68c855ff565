"""Placement as data: one table from the logical axes of arrays to the axes of the mesh."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

RULES: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "seq": ("context",),
    "rows": ("data", "fsdp", "expert", "context"),  # A batch that `Execution.fold` has folded.
    "experts": ("expert",),
    "embed": ("fsdp", "expert", "context"),
    "heads": ("model",),
    "mlp": ("model",),
    "vocab": ("model",),
}


class Axis(NamedTuple):
    """A logical axis of `count` units that may be split between devices, each `width` elements wide."""

    name: str
    units: int
    width: int = 1

    @property
    def size(self) -> int:
        return self.units * self.width


def mesh_axes(axes: Sequence[Axis], mesh_sizes: Mapping[str, int]) -> list[tuple[str, ...]]:
    """The mesh axes that split each logical axis. One that does not divide evenly is replicated.

    A mesh axis goes to the first logical axis that asks for it, so `fsdp` splits the batch of an
    activation and the `embed` axis of a weight.
    """
    taken: set[str] = set()
    result = []
    for axis in axes:
        wanted = tuple(name for name in RULES.get(axis.name, ()) if name in mesh_sizes and name not in taken)
        divides = axis.units % math.prod(mesh_sizes[name] for name in wanted) == 0
        result.append(tuple(name for name in wanted if divides and mesh_sizes[name] > 1))
        if divides or axis.name in ("batch", "seq", "rows"):
            taken.update(wanted)
    return result


def size_per_device(axes: Sequence[Axis], mesh_sizes: Mapping[str, int]) -> int:
    shards = math.prod(mesh_sizes[name] for names in mesh_axes(axes, mesh_sizes) for name in names)
    return math.prod(axis.size for axis in axes) // shards


def sharding_for(axes: Sequence[Axis], mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in mesh_axes(axes, mesh.shape))))


# What the backward pass computes again, beyond elementwise work: nothing, the MLP, or the whole block.
Remat = Literal["none", "mlp", "full"]
AttentionKernel = Literal["plain", "blockwise", "cudnn", "splash"]
PagedKernel = Literal["loop", "hopper", "ragged"]


@dataclass(frozen=True)
class Execution:
    """How a model is run. Up to rounding, none of it changes what the model computes."""

    mesh: Mesh
    dtype: DTypeLike = jnp.float32
    platform: str = "cpu"
    attention: AttentionKernel = "blockwise"
    remat: Remat = "none"
    native: bool = False  # Whether the CPU's compiled kernels are used.
    paged_attention: PagedKernel = "loop"  # On a CPU, `native` takes the loop's place.

    @property
    def native_products(self) -> bool:
        """The compiler cannot split such a product between devices."""
        return self.native and self.mesh.size == 1

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Trace under this. Left alone, accelerators multiply float32 in bfloat16 or TF32."""
        exact = self.platform != "cpu" and self.dtype == jnp.float32
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()

    def sharding(self, *axes: Axis) -> NamedSharding:
        return sharding_for(axes, self.mesh)

    def shards(self, mesh_axis: str) -> int:
        return self.mesh.shape.get(mesh_axis, 1)

    def fold(self, x: jax.Array) -> jax.Array:
        """Makes each device's part of a sequence a row of the batch, with no exchange between devices.

        Only then can `[batch, seq, ...]` be flattened to a list of tokens that stay where they are.
        """
        batch, seq, *rest = x.shape
        batch_shards, seq_shards = self._token_shards(batch, seq)
        if seq_shards == 1:
            return x
        parts = x.reshape(batch_shards, -1, seq_shards, seq // seq_shards, *rest)
        return parts.swapaxes(1, 2).reshape(batch * seq_shards, -1, *rest)

    def unfold(self, x: jax.Array, batch: int, seq: int) -> jax.Array:
        """The inverse of `fold`, from its result or from that flattened. `x` has one more axis, of features."""
        batch_shards, seq_shards = self._token_shards(batch, seq)
        if seq_shards > 1:
            x = x.reshape(batch_shards, seq_shards, batch // batch_shards, -1, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(batch, seq, -1)

    def _token_shards(self, batch: int, seq: int) -> list[int]:
        splits = mesh_axes([Axis("batch", batch), Axis("seq", seq)], self.mesh.shape)
        return [math.prod(map(self.shards, names)) for names in splits]

    def constrain(self, array: jax.Array, *axes: str | Axis) -> jax.Array:
        """Tells the compiler where an activation lives, so that it never has to guess."""
        if self.mesh.size == 1:
            return array
        sized = [
            Axis(axis, size) if isinstance(axis, str) else axis for axis, size in zip(axes, array.shape, strict=True)
        ]
        return jax.lax.with_sharding_constraint(array, self.sharding(*sized))
