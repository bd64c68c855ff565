"""Runs a kernel that mixes a sequence's tokens on each device's own heads, as the compiler cannot split one.

Along the `context` axis, devices first trade their parts of the sequences for whole sequences of fewer heads, and
afterwards trade back (Jacobs et al. 2023, "DeepSpeed Ulysses"). So every kernel serves there as it is, and every device
has as much to do as the others.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.parallel.sharding import Axis, Execution


def on_whole_sequences(
    kernel: Callable[..., jax.Array],
    arrays: Sequence[Float[Array, "batch seq heads dim"]],
    segments: Int[Array, "batch seq"],
    per_head: Any,
    execution: Execution,
    check_vma: bool = False,
) -> Float[Array, "batch seq heads dim"]:
    """Calls `kernel(*arrays, segments, per_head)`. The other arrays may have fewer heads than the first, as keys do."""
    if execution.mesh.size == 1:
        return kernel(*arrays, segments, per_head)

    batch, seq, num_heads, _ = arrays[0].shape
    rows, parts, heads = execution.sharding(Axis("batch", batch), Axis("seq", seq), Axis("heads", num_heads)).spec
    if heads is not None:
        arrays = [_with_heads(each, math.lcm(each.shape[2], execution.shards("model"))) for each in arrays]

    def on_device(arrays: Sequence[jax.Array], segments: jax.Array, per_head: Any) -> jax.Array:
        if parts is None:
            return kernel(*arrays, segments, per_head)
        return _traded(kernel, arrays, segments, per_head, execution.shards("context"))

    spec = PartitionSpec(rows, parts, heads, None)
    return jax.shard_map(
        on_device,
        mesh=execution.mesh,
        in_specs=(spec, PartitionSpec(rows, None), PartitionSpec(heads)),
        out_specs=spec,
        check_vma=check_vma and parts is None,
    )(arrays, segments, per_head)


def _with_heads(x: jax.Array, num_heads: int) -> jax.Array:
    return jnp.repeat(x, num_heads // x.shape[2], axis=2)


def _traded(
    kernel: Callable[..., jax.Array], arrays: Sequence[jax.Array], segments: jax.Array, per_head: Any, num_shards: int
) -> jax.Array:
    num_heads = arrays[0].shape[2]
    if num_blank := -num_heads % num_shards:
        arrays = [jnp.pad(_with_heads(each, num_heads), [(0, 0), (0, 0), (0, num_blank), (0, 0)]) for each in arrays]
    else:
        arrays = [_with_heads(each, math.lcm(each.shape[2], num_shards)) for each in arrays]

    def own_heads(values: jax.Array) -> jax.Array:
        padded = jnp.pad(values, [(0, num_blank)] + [(0, 0)] * (values.ndim - 1))
        return padded.reshape(num_shards, -1, *values.shape[1:])[jax.lax.axis_index("context")]

    whole = jax.lax.all_to_all(list(arrays), "context", split_axis=2, concat_axis=1, tiled=True)
    mixed = kernel(*whole, segments, jax.tree.map(own_heads, per_head))
    return jax.lax.all_to_all(mixed, "context", split_axis=1, concat_axis=2, tiled=True)[:, :, :num_heads]
