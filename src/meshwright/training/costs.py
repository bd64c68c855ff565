"""What a way of laying out a step costs each device, by arithmetic: memory, and bytes sent."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from meshwright.io.terminal import counted
from meshwright.kernels.tuning import TUNING
from meshwright.nn.weights import Weight, bytes_per_device
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Remat, size_per_device
from meshwright.training.optimizer import Optimizer
from meshwright.training.task import Task

GENERATING = "generating"


@dataclass(frozen=True)
class Layout:
    mesh: MeshShape
    micro_batch_size: int
    num_micro_batches: int
    remat: Remat
    accumulator: str = "float32"

    @property
    def examples_per_device(self) -> int:
        return self.micro_batch_size // self.mesh.batch_shards

    def __str__(self) -> str:
        batches = f"{self.num_micro_batches} x {counted(self.micro_batch_size, 'example')} a step"
        summed = "" if self.accumulator == "float32" else f", summed in {self.accumulator}"
        return f"{self.mesh}; {batches}{summed}; remat={self.remat}"


def _size(weights: Mapping[str, Weight], mesh: MeshShape) -> int:
    return sum(size_per_device(spec.axes, mesh.sizes) for spec in weights.values())


def held_bytes(task: Task, optimizer: Optimizer, layout: Layout, dtype: str, platform: str) -> dict[str, int]:
    """All but activations. Of the micro-batches, it matters only whether there are several."""
    trained = _size(task.trained, layout.mesh)
    narrow = jnp.dtype(dtype).itemsize
    gradients = 4 * trained
    if layout.num_micro_batches > 1:
        # A micro-batch's gradient and the sum; in bfloat16 also the cast weights. The last byte is
        # what the TPU compiler takes beyond those for GPT-J.
        extra = narrow + jnp.dtype(layout.accumulator).itemsize - 4
        gradients += (extra if dtype == "float32" else extra + narrow + 1) * trained
    frozen = bytes_per_device(task.frozen, layout.mesh.sizes, dtype)
    copies = 0.0
    if TUNING[platform].copies_weights:
        copies = 0.6 * frozen + 1.5 * trained * (layout.num_micro_batches == 1 and dtype != "float32")
    generating = task.generating_bytes(layout.mesh, dtype, platform)
    saved = 4 * (trained + _size(task.buffers, layout.mesh))
    return {
        "weights": saved,
        "frozen weights": frozen,
        "optimizer": bytes_per_device(optimizer.state, layout.mesh.sizes, "float32")
        + (saved if optimizer.ema_decay else 0),
        "gradients": gradients,
        "working copies": round(copies) + task.copied_bytes(layout.mesh, dtype, platform),
        **({GENERATING: generating} if generating else {}),
    }


def traffic_bytes(task: Task, layout: Layout, dtype: str) -> dict[str, int]:
    """By mesh axis, on rings: a gather or a scatter sends all but a device's own share, and a sum twice that."""
    mesh = layout.mesh
    narrow = jnp.dtype(dtype).itemsize
    per_example = narrow * layout.examples_per_device

    def gathered(with_experts: bool) -> int:
        """Weights go out for each pass, and gradients come back."""
        trained, frozen = (
            {name: spec for name, spec in weights.items() if with_experts or not spec.by_expert}
            for weights in (task.trained, task.frozen)
        )
        return 3 * narrow * _size(trained, mesh) + 2 * bytes_per_device(frozen, mesh.sizes, dtype)

    exchanged = task.exchanged_values(mesh, layout.remat)
    once = {
        "data": 2 * narrow * _size(task.trained, mesh) * (mesh.data - 1) / mesh.data,
        "fsdp": gathered(with_experts=True) * (mesh.fsdp - 1),
        "context": gathered(with_experts=True) * mesh.fsdp * (mesh.context - 1),
        "expert": gathered(with_experts=False) * mesh.fsdp * mesh.context * (mesh.expert - 1),
        "model": 2 * per_example * task.summed_values(layout.remat) / mesh.context * (mesh.model - 1) / mesh.model,
    }
    return {
        axis: round((once[axis] + per_example * exchanged.get(axis, 0)) * layout.num_micro_batches)
        for axis in mesh.sizes
    }
