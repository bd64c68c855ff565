"""Causal attention over packed rows, with a kernel for each platform.

Every kernel takes the same arguments and gives the same values. Queries arrive already scaled.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.errors import InputError
from meshwright.kernels.attention import blockwise, cudnn, native, plain, splash
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.relative import DistanceBias
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import AttentionKernel, Axis, Execution

__all__ = ["Pattern", "attend", "choose_kernel", "with_kernel_outputs"]


@jax.named_scope("attend")
def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    execution: Execution,
    bias: DistanceBias | None = None,
) -> Float[Array, "batch seq heads dim"]:
    """Each token attends to itself and to the earlier tokens of its own segment. Only `plain` takes a bias."""
    on_cpu = execution.platform == "cpu"
    kernels: dict[str, Callable[..., jax.Array]] = {
        "plain": plain.attend,
        "blockwise": native.attend if execution.native else functools.partial(blockwise.attend, in_turn=on_cpu),
        "cudnn": cudnn.attend,
        "splash": functools.partial(splash.attend, interpret=on_cpu),
    }

    def kernel(*inputs: Any) -> jax.Array:
        *arrays, bias = inputs
        return kernels[execution.attention](*arrays, pattern, **({} if bias is None else {"bias": bias}))

    if execution.mesh.size == 1:
        return kernel(query, key, value, segments, bias)

    # The compiler cannot split a fused kernel, so each device runs it on its own rows and heads.
    batch, _, num_heads, _ = query.shape
    rows, heads = execution.sharding(Axis("batch", batch), Axis("heads", num_heads)).spec
    if heads is not None:
        num_kv_heads = key.shape[2]
        copies = math.lcm(num_kv_heads, execution.mesh.shape["model"]) // num_kv_heads
        key = jnp.repeat(key, copies, axis=2)
        value = jnp.repeat(value, copies, axis=2)
    spec = PartitionSpec(rows, None, heads, None)
    return jax.shard_map(
        kernel,
        mesh=execution.mesh,
        in_specs=(spec, spec, spec, PartitionSpec(rows, None), PartitionSpec(heads)),
        out_specs=spec,
        check_vma=execution.attention in ("plain", "blockwise") and not execution.native,
    )(query, key, value, segments, bias)


def choose_kernel(
    wanted: AttentionKernel | None,
    hardware: Hardware,
    dtype: str,
    *,
    seq_len: int,
    head_dims: Collection[int],
    soft_capped: bool,
    biased: bool,
) -> AttentionKernel:
    """The fastest kernel that can compute this attention here, or the `wanted` one if that can."""
    obstacles: dict[AttentionKernel, str | None] = {
        "cudnn": "it needs an NVIDIA GPU",
        "splash": "it needs a TPU",
        "blockwise": None,
    }
    if hardware.platform == "gpu":
        found = [cudnn.obstacle(hardware.generation, jnp.dtype(dtype), dim, seq_len, soft_capped) for dim in head_dims]
        obstacles["cudnn"] = next(filter(None, found), None)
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
