"""Chooses the mesh, the micro-batch and the rematerialisation: the quickest choice that fits in memory.

Arithmetic ranks the choices and rules out the hopeless ones; the compiler then has the last word.
"""

import functools
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp

from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.terminal import memory_size, warn
from meshwright.kernels import native
from meshwright.kernels.tuning import TUNING, speed_options
from meshwright.parallel import debugging, hosts
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, all_shapes, build_mesh, parse_mesh
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.training.costs import GENERATING, Layout, held_bytes
from meshwright.training.optimizer import Optimizer
from meshwright.training.step import Program
from meshwright.training.task import Task

_MAX_COMPILES = 8
_SURE_SHARE = 0.95  # Of a device, within which an estimate is trusted without the compiler.
_REMAT_COST = {"none": 1.0, "mlp": 1.2, "full": 1.33}
_SPLIT_COST = {"data": 0.0, "fsdp": 0.01, "expert": 0.05, "context": 0.1, "model": 0.25}  # Of doubling each axis.


class DoesNotFit(InputError):
    layout: Layout | None = None  # The least that the compiler was asked for, and its figure.
    bytes_per_device: int | None = None


@dataclass(frozen=True)
class CompiledStep:
    layout: Layout
    program: Program
    executable: Any
    bytes_per_device: int


class Planner:
    def __init__(self, task: Task, hardware: Hardware) -> None:
        config = task.config
        assert config.batch_size
        self._task = task
        self._hardware = hardware
        self._tuning = TUNING[hardware.platform]
        self._wanted = config.compute
        self._batch_size = config.batch_size
        self._optimizer = Optimizer(config.optimizer, task.trained, config.earlier_steps)
        self.dtype = config.compute.dtype or hardware.fastest_dtype
        self.attention = task.attention_kernel(hardware, self.dtype)
        self._options = speed_options(hardware)
        num_devices = len(hardware.devices)
        splits = task.num_experts, (task.seq_len or 0) if task.splits_sequences else 0
        meshes = [parse_mesh(config.mesh, num_devices)] if config.mesh else all_shapes(num_devices, *splits)
        meshes[0].check_splits(*splits)
        self._idle_weights = task.num_parameters / task.num_active_parameters - 1  # For each one that a token uses.
        layouts = sorted((each for mesh in meshes for each in self._layouts(mesh)), key=self._relative_time)
        self._held: dict[tuple[MeshShape, bool, str], dict[str, int]] = {}
        self._estimates = {layout: sum(self.estimate(layout).values()) for layout in layouts}
        limit = hardware.bytes_per_device
        # Those that are too close to call come after the others, but before any that rounds the gradient.
        self.candidates = sorted(
            (each for each in layouts if self._estimates[each] <= 1.1 * limit),
            key=lambda each: (
                self._hides_noise(each),
                each.num_micro_batches if task.whole_batch else 0,
                each.accumulator != "float32",
                self._estimates[each] > limit,
            ),
        )

    def check_may_fit(self) -> None:
        if not self.candidates:
            raise self._does_not_fit(f"about {memory_size(min(self._estimates.values()))}")

    def surely_fits(self, layout: Layout) -> bool:
        return self._estimates[layout] <= _SURE_SHARE * self._hardware.bytes_per_device

    def surest(self) -> Layout:
        """The first choice that arithmetic can vouch for, or else the one that needs least."""
        return next(filter(self.surely_fits, self.candidates), min(self._estimates, key=self._estimates.__getitem__))

    def _hides_noise(self, layout: Layout) -> bool:
        """Where the gradient's noise is wanted, layouts that accumulate as the config does come first."""
        wanted = self._task.noise_batch_size
        return bool(
            wanted
            and (layout.num_micro_batches == 1 or layout.micro_batch_size > max(wanted, layout.mesh.batch_shards))
        )

    def _layouts(self, mesh: MeshShape) -> list[Layout]:
        per_device = math.ceil(self._batch_size / mesh.batch_shards)
        if self._wanted.micro_batch_size:
            sizes = {min(per_device, math.ceil(self._wanted.micro_batch_size / mesh.batch_shards))}
        elif self._task.whole_batch:
            sizes = {math.ceil(per_device / 2**halvings) for halvings in range(per_device.bit_length() + 1)}
        else:
            most = max(1, self._tuning.micro_batch_tokens * mesh.context // self._task.tokens_per_example)
            sizes = {
                math.ceil(per_device / math.ceil(per_device / size)) for size in range(1, min(most, per_device) + 1)
            }
        sums_itself = not self._task.gradient_cache  # Or else the backward pass does, in float32.
        return [
            Layout(mesh, size * mesh.batch_shards, math.ceil(per_device / size), remat, accumulator)
            for size in sorted(sizes)
            for remat in ([self._wanted.remat] if self._wanted.remat else get_args(Remat))
            for accumulator in dict.fromkeys(
                ["float32", self.dtype if size < per_device and sums_itself else "float32"]
            )
        ]

    def _relative_time(self, layout: Layout) -> float:
        """A rule of thumb. Padding, recomputing, small micro-batches and communication all cost time."""
        mesh = layout.mesh
        padding = layout.micro_batch_size * layout.num_micro_batches / self._batch_size
        if self._task.packs:  # Only the last micro-batch that is used has padding, and on average that is half of it.
            num_rows = self._task.fill * self._batch_size
            padding = max(layout.micro_batch_size, num_rows + (layout.micro_batch_size - 1) / 2) / num_rows
        tokens = layout.examples_per_device * self._task.tokens_per_example / mesh.context
        moved = 1 + self._idle_weights / mesh.expert  # A device handles all its experts, however few tokens use each.
        weight_traffic = 1 + moved * (250 if mesh.fsdp * mesh.context > 1 else 100) / tokens
        communication = math.prod(1 + _SPLIT_COST[axis] * math.log2(size) for axis, size in mesh.sizes.items())
        return padding * _REMAT_COST[layout.remat] * weight_traffic * communication

    def estimate(self, layout: Layout) -> dict[str, int]:
        """A device's bytes, by part."""
        task = self._task
        platform = self._hardware.platform
        if (key := (layout.mesh, layout.num_micro_batches > 1, layout.accumulator)) not in self._held:
            self._held[key] = held_bytes(task, self._optimizer, layout, self.dtype, platform)
        activations = task.activation_bytes(layout.examples_per_device, layout.mesh, layout.remat, self.dtype, platform)
        return self._held[key] | {"activations": activations}

    def _may_fit(self, layout: Layout, failed: Layout) -> bool:
        """Estimates err differently with and without accumulation, so one says little about the other."""
        alike = (layout.num_micro_batches > 1) == (failed.num_micro_batches > 1)
        return not alike or self._estimates[layout] < 0.99 * self._estimates[failed]

    def _does_not_fit(self, amount: str) -> DoesNotFit:
        return DoesNotFit(
            f"Training needs {amount} a device, and there is room for "
            f"{memory_size(self._hardware.bytes_per_device)} on each of {len(self._hardware.devices)}.",
            self.memory_advice,
        )

    @property
    def memory_advice(self) -> str:
        wanted = self._wanted
        fixed = {
            "mesh": self._task.config.mesh,
            "compute.micro_batch_size": wanted.micro_batch_size,
            "compute.remat": wanted.remat not in (None, "full"),
            "compute.dtype": wanted.dtype == "float32" and self._hardware.fastest_dtype != "float32",
        }
        names = " and ".join(name for name, is_fixed in fixed.items() if is_fixed)
        ways = filter(None, [self._task.memory_advice, names and f"leave {names} to be chosen"])
        text = ", ".join([*ways, "or use more devices."]).removeprefix("or ")
        return text[0].upper() + text[1:]

    @functools.cached_property
    def _native(self) -> bool:
        """Hosts must run one program, so one without a compiler decides for all."""
        return all(hosts.gather(native.in_use(self._hardware.platform)))

    def program(self, layout: Layout, attention: AttentionKernel | None = None) -> Program:
        mesh = build_mesh(layout.mesh, self._hardware.devices)
        dtype = jnp.dtype(self.dtype)
        attention = attention or self.attention
        execution = Execution(mesh, dtype, self._hardware.platform, attention, layout.remat, self._native)
        return Program(
            self._task,
            self._optimizer,
            execution,
            layout.micro_batch_size,
            layout.num_micro_batches,
            layout.accumulator,
        )

    def compile(self, hopeless_too: bool = False) -> CompiledStep:
        """With `hopeless_too`, the compiler is asked even where arithmetic rules every layout out."""
        candidates = self.candidates or ([self.surest()] if hopeless_too else [])
        limit = self._hardware.bytes_per_device
        refusal = self._does_not_fit(f"more than {memory_size(limit)}")
        for _ in range(_MAX_COMPILES):
            if not candidates:
                break
            layout = candidates[0]
            if debugging.runs_stepwise():
                program = self.program(layout)
                return CompiledStep(layout, program, program.stepwise, self._estimates[layout])
            try:
                program, executable = self._compile_or_give_way(layout)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                reason = first_line(error).removeprefix("RESOURCE_EXHAUSTED: ")
                needed = _bytes_refused(str(error))
            else:
                needed = _bytes_needed(executable) + self.estimate(layout).get(GENERATING, 0)
                if needed <= limit:
                    return CompiledStep(layout, program, executable, needed)
                reason = f"It needs {memory_size(needed)} a device."
            warn(f"{layout} does not fit. {reason}")
            if needed and needed < (refusal.bytes_per_device or math.inf):
                refusal.layout = layout
                refusal.bytes_per_device = needed
            candidates = [each for each in candidates if self._may_fit(each, failed=layout)]
        raise refusal

    def _compile_or_give_way(self, layout: Layout) -> tuple[Program, Any]:
        """The speed options and a fused kernel that we chose are given up, if the compiler refuses them."""
        kernels = [self.attention]
        if self.attention in ("cudnn", "splash") and not self._wanted.attention:
            kernels.append("blockwise" if self._task.seq_len else "plain")
        failures: list[Exception] = []
        for kernel, options in itertools.product(kernels, [self._options, {}] if self._options else [{}]):
            program = self.program(layout, kernel)
            try:
                executable = program.compile(options)
            except Exception as error:  # Pallas and cuDNN raise many kinds.
                failures.append(error)
                if isinstance(error, MeshwrightError) or _is_out_of_memory(error):
                    break
                continue
            if kernel != self.attention:
                cause = first_line(failures[bool(self._options)])
                warn(f"{self.attention} attention did not compile, so the slower {kernel} is used: {cause}")
            if options != self._options:
                warn(f"The compiler refused our speed options, so steps may be slower: {first_line(failures[-1])}")
            self.attention = kernel
            self._options = options
            return program, executable
        raise failures[-1]


def _is_out_of_memory(error: Exception) -> bool:
    """A TPU's small vector memory is a matter for the kernel, not for the layout."""
    return "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in first_line(error).lower()


def _bytes_refused(message: str) -> int | None:
    match = re.search(r"(?:Used |required for HLO temporaries \()([\d.]+)([GT])", message)
    return round(float(match[1]) * 2 ** (30 if match[2] == "G" else 40)) if match else None


def _bytes_needed(executable: Any) -> int:
    memory = executable.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
