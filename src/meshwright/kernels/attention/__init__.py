"""Causal attention over packed rows, with a kernel for each platform.

Every kernel takes the same arguments and gives the same values. Queries arrive already scaled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.kernels.attention import blockwise, cudnn, plain, splash
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.relative import DistanceBias
from meshwright.parallel.sharding import Axis, Execution

__all__ = ["Pattern", "attend"]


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
        "blockwise": functools.partial(blockwise.attend, in_turn=on_cpu),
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
        key, value = jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    spec = PartitionSpec(rows, None, heads, None)
    return jax.shard_map(
        kernel,
        mesh=execution.mesh,
        in_specs=(spec, spec, spec, PartitionSpec(rows, None), PartitionSpec(heads)),
        out_specs=spec,
        check_vma=execution.attention in ("plain", "blockwise"),
    )(query, key, value, segments, bias)
