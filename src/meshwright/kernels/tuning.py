"""The sizes and compiler settings that suit each platform. Other code reads them here, and asks for no platform."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.parallel.devices import Hardware


@dataclass(frozen=True, kw_only=True)
class Tuning:
    # Training.
    scan_layers: bool  # On a CPU a scan copies every layer's weights; elsewhere it saves minutes of compiling.
    copies_weights: bool  # Whether XLA casts the weights, or lays them out anew, ahead of the loop over layers.
    overlaps_buffers: bool  # Whether a layer's backward pass, the logits and the head's gradient share memory.
    copies_of_experts: int  # How many times over a step holds one layer's experts, in gathered copies and gradients.
    micro_batch_tokens: int  # Past this many on a device, a larger micro-batch costs memory and gains no speed.
    least_logits_per_chunk: int
    chunk_as_large_as_table: bool
    training_options: Mapping[str, Any]
    checksum_options: Mapping[str, Any]

    # Generating.
    step_sizes: tuple[int, ...]  # In tokens.
    wide_step_sizes: tuple[int, ...]  # Only for batches of more than 64, as they keep replies waiting for longer.
    step_slack: int  # The padding that costs as much as one more step.
    tokens_to_double_a_step: int  # So many cost as much arithmetic as reading the weights takes time.
    default_max_batch: int
    default_cache_bytes: float  # A CPU's memory has other users.
    decoding_options: Mapping[str, Any]

    # Running an encoder over many inputs: how much one device takes at once.
    pixels_per_device: int
    diffusion_pixels_per_device: int
    tokens_per_device: int
    large_encoder_dtype: str

    def logits_per_chunk(self, table_size: int) -> int:
        """How many logits a device holds at once. Each chunk passes over the whole table, so more is faster."""
        return max(self.least_logits_per_chunk, table_size if self.chunk_as_large_as_table else 0)


# By default the CPU orders work for concurrency, which holds a quarter more scratch memory at no gain.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_CPU = Tuning(
    scan_layers=False,
    copies_weights=False,
    overlaps_buffers=False,
    copies_of_experts=1,
    micro_batch_tokens=2048,
    least_logits_per_chunk=2**25,
    chunk_as_large_as_table=True,
    training_options=_IN_ORDER,
    # Without the tree of partial sums that only floats need, a CPU takes a fifth of the time.
    checksum_options={"xla_disable_hlo_passes": "tree_reduction_rewriter"},
    step_sizes=(1, 4, 8, 12, 16, 32, 64, 128),
    wide_step_sizes=(256,),
    step_slack=12,
    tokens_to_double_a_step=6,
    default_max_batch=16,
    default_cache_bytes=2**30,
    decoding_options=_IN_ORDER,
    pixels_per_device=2**17,
    diffusion_pixels_per_device=2**14,
    tokens_per_device=2**12,
    large_encoder_dtype="float32",
)
_TPU = Tuning(
    scan_layers=True,
    copies_weights=True,
    overlaps_buffers=True,
    copies_of_experts=2,
    micro_batch_tokens=16384,
    least_logits_per_chunk=2**27,
    chunk_as_large_as_table=False,
    training_options={},
    checksum_options={},
    step_sizes=(1, 16, 64, 256, 1024),
    wide_step_sizes=(),
    step_slack=512,
    tokens_to_double_a_step=200,
    default_max_batch=64,
    default_cache_bytes=math.inf,
    decoding_options={},
    pixels_per_device=2**22,
    diffusion_pixels_per_device=2**16,
    tokens_per_device=2**13,
    large_encoder_dtype="bfloat16",
)
_GPU = dataclasses.replace(
    _TPU,
    overlaps_buffers=False,
    copies_of_experts=5,
    micro_batch_tokens=32768,
    # By default a loop stays out of CUDA graphs, and each of its small kernels is launched from the host.
    decoding_options={"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"},
    diffusion_pixels_per_device=2**18,
    tokens_per_device=2**14,
)
TUNING: Mapping[str, Tuning] = {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}

# These let XLA compute while devices exchange weights and gradients. MaxText trains with them.
_OVERLAP_OPTIONS = {
    "gpu": ("xla_gpu_enable_latency_hiding_scheduler",),
    "tpu": (
        "xla_enable_async_all_gather",
        "xla_tpu_enable_async_collective_fusion",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_async_collective_fusion_multiple_steps",
        "xla_tpu_overlap_compute_collective_tc",
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_data_parallel_opt_different_sized_ops",
    ),
}
_V6E_SCOPED_VMEM_KIB = 98304  # Of its 128 MiB, what one operation may use.


def speed_options(hardware: Hardware) -> dict[str, Any]:
    """For the training step, which must compile without them too. A flag that the user has set is left to them."""
    names = _OVERLAP_OPTIONS.get(hardware.platform, ()) if len(hardware.devices) > 1 else ()
    options: dict[str, Any] = dict.fromkeys(names, True)
    if hardware.platform == "tpu" and hardware.generation == 6:
        options["xla_tpu_scoped_vmem_limit_kib"] = _V6E_SCOPED_VMEM_KIB
    flags = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    given = {flag.lstrip("-").partition("=")[0] for flag in flags}
    return {name: value for name, value in options.items() if name not in given}
