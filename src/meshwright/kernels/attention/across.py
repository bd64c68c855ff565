"""A U-Net's attention, from an image's places to themselves and to a text, with a kernel for each platform."""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from meshwright.kernels.attention import cudnn, splash
from meshwright.kernels.attention.bidirectional import attend_all, attend_fused, can_fuse, choose_encoder_kernel
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import AttentionKernel, Axis, Execution


def choose_unet_kernel(
    wanted: AttentionKernel | None, hardware: Hardware, dtype: str, head_dims: Collection[int]
) -> AttentionKernel:
    has_splash = hardware.platform == "tpu" and not splash.obstacle(int(hardware.generation), 0)
    if has_splash and wanted in (None, "splash"):
        return "splash"
    return choose_encoder_kernel(wanted, hardware, dtype, head_dims)


def attend_across(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch keys width"],
    value: Float[Array, "batch keys width"],
    num_heads: int,
    present: Bool[Array, "batch keys"] | None,
    execution: Execution,
) -> Float[Array, "batch queries width"]:
    """The keys that are `present` come first. Without that, they are the queries' own places and no more."""
    num_queries = query.shape[1]
    if present is None and can_fuse(num_queries, execution):
        return attend_fused(query, key, value, num_heads, execution)
    kernel: Callable[..., jax.Array]
    if execution.attention == "splash" and splash.takes(num_queries):
        kernel = functools.partial(splash.attend_across, interpret=execution.platform == "cpu")
    elif execution.attention == "cudnn" and can_fuse(num_queries, execution) and num_queries % 2 == 0:
        kernel = cudnn.attend_across
    else:
        return attend_all(query, key, value, num_heads, present)

    # The compiler cannot split a fused kernel, so each device runs it on its own rows and heads.
    queries, keys, values = (x.reshape(*x.shape[:2], num_heads, -1) for x in (query, key, value))
    rows, heads = execution.sharding(Axis("batch", len(query)), Axis("heads", num_heads)).spec
    spec = PartitionSpec(rows, None, heads, None)
    specs = (spec, spec, spec, PartitionSpec(rows, None))
    on_each = jax.shard_map(kernel, mesh=execution.mesh, in_specs=specs, out_specs=spec, check_vma=False)
    present = jnp.ones(key.shape[:2], bool) if present is None else present
    return on_each(queries * queries.shape[-1] ** -0.5, keys, values, present).reshape(query.shape)
