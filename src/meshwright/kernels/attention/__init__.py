"""Causal attention over packed rows, with a kernel for each platform.

Every kernel takes the same arguments and gives the same values. Queries arrive already scaled.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.errors import InputError
from meshwright.kernels.attention import blockwise, cudnn, native, plain, splash
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.attention.shared import SharedPrefixes, taken
from meshwright.kernels.by_head import on_whole_sequences
from meshwright.kernels.relative import DistanceBias
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import AttentionKernel, Execution

__all__ = ["Pattern", "attend", "choose_kernel", "with_kernel_outputs"]


@jax.named_scope("attend")
def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"] | SharedPrefixes,
    pattern: Pattern,
    execution: Execution,
    bias: DistanceBias | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads dim"]:
    """Each token attends to itself and to the earlier tokens of its own segment. Only `plain` takes a bias.

    A head's sink is the score of one more key, which has no value.
    """
    if isinstance(segments, SharedPrefixes):
        query, key, value = (taken(each, segments.sources, execution) for each in (query, key, value))
        mixed = attend(query, key, value, segments.segments, pattern, execution, bias, sinks)
        return taken(mixed, segments.places, execution)

    on_cpu = execution.platform == "cpu"
    kernels: dict[str, Callable[..., jax.Array]] = {
        "plain": plain.attend,
        "blockwise": native.attend if execution.native else functools.partial(blockwise.attend, in_turn=on_cpu),
        "cudnn": cudnn.attend,
        "splash": functools.partial(splash.attend, interpret=on_cpu),
    }

    def kernel(*inputs: Any) -> jax.Array:
        *arrays, per_head = inputs
        return kernels[execution.attention](*arrays, pattern, **per_head)

    per_head = {name: each for name, each in (("bias", bias), ("sinks", sinks)) if each is not None}
    in_xla = execution.attention in ("plain", "blockwise") and not execution.native and sinks is None
    return on_whole_sequences(kernel, (query, key, value), segments, per_head, execution, check_vma=in_xla)


def choose_kernel(
    wanted: AttentionKernel | None,
    hardware: Hardware,
    dtype: str,
    *,
    seq_len: int,
    head_dims: Collection[int],
    soft_capped: bool,
    biased: bool,
    has_sinks: bool = False,
) -> AttentionKernel:
    """The fastest kernel that can compute this attention here, or the `wanted` one if that can."""
    obstacles: dict[AttentionKernel, str | None] = {
        "cudnn": "it needs an NVIDIA GPU",
        "splash": "it needs a TPU",
        "blockwise": None,
    }
    if hardware.platform == "gpu":
        found = [cudnn.obstacle(hardware.generation, jnp.dtype(dtype), dim, seq_len, soft_capped) for dim in head_dims]
        obstacles["cudnn"] = "it has no attention sinks" if has_sinks else next(filter(None, found), None)
    if hardware.platform == "tpu":
        obstacles["splash"] = splash.obstacle(int(hardware.generation), seq_len)
    if biased:
        obstacles = dict.fromkeys(obstacles, "it cannot add relative positions")
    if wanted and obstacles.get(wanted):
        raise InputError(f"compute.attention={wanted} cannot be used: {obstacles[wanted]}.", "Leave it to be chosen.")
    return wanted or next((kernel for kernel, obstacle in obstacles.items() if obstacle is None), "plain")


def with_kernel_outputs(policy: Callable[..., Any], execution: Execution) -> Callable[..., Any]:
    """A checkpoint policy that also keeps what a fused kernel made for its own backward pass."""
    if execution.attention == "cudnn" and execution.remat != "full":
        return jax.checkpoint_policies.save_from_both_policies(policy, cudnn.keep_forward_pass)
    return policy
