"""Paged attention (Kwon et al. 2023), for a step that mixes many sequences, with a kernel for each platform.

A step is one flat list of tokens. Each sequence in it has a slot, whose row of the page table says where its keys
and values lie.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from meshwright.kernels.attention.paged import hopper, loop, native, ragged
from meshwright.kernels.attention.paged.loop import blocking_for
from meshwright.kernels.attention.paged.pages import PAGE_TOKENS, KvCache, Paging
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.relative import DistanceBias
from meshwright.parallel.sharding import Axis, Execution

__all__ = ["PAGE_TOKENS", "KvCache", "Paging", "attend", "blocking_for", "cache_axes"]


def cache_axes(pages: Axis, heads: Axis, dim: Axis, execution: Execution) -> tuple[list[Axis] | None, ...]:
    """Those of a layer's keys and of its values, as its kernel lays them out."""
    tokens = Axis("page", PAGE_TOKENS)
    if execution.paged_attention == "ragged":
        return [pages, tokens, heads._replace(width=2), Axis("dim", dim.size + -dim.size % ragged.LANES)], None
    if execution.native:
        padded = Axis("dim", dim.size + -dim.size % PAGE_TOKENS)
        return [pages, heads, padded, tokens], [pages, heads, tokens, padded]
    return [pages, heads, tokens, dim], [pages, heads, tokens, dim]


@jax.named_scope("attend_paged")
def attend(
    query: Float[Array, "tokens heads dim"],
    key: Float[Array, "tokens kv_heads dim"],
    value: Float[Array, "tokens kv_heads dim"],
    cache: KvCache,
    paging: Paging,
    pattern: Pattern,
    execution: Execution,
    bias: DistanceBias | None = None,
) -> tuple[Float[Array, "tokens heads dim"], KvCache]:
    """Stores the step's keys and values, and lets each token attend to its sequence so far."""
    in_loop = functools.partial(loop.attend, blocking=blocking_for(execution.platform))
    kernels: dict[str, Callable[..., Any]] = {
        "loop": native.attend if execution.native else in_loop,
        "hopper": functools.partial(in_loop, attend_singles=hopper.attend_singles),
        "ragged": ragged.attend,
    }
    kernel = functools.partial(kernels[execution.paged_attention], pattern=pattern)
    if execution.mesh.size == 1:
        return kernel(query, key, value, cache, paging, bias)
    heads = execution.sharding(Axis("heads", key.shape[1])).spec
    by_head = PartitionSpec(None, *heads)
    of_cache = PartitionSpec(None, None, *heads) if execution.paged_attention == "ragged" else by_head
    return jax.shard_map(
        kernel,
        mesh=execution.mesh,
        in_specs=(by_head, by_head, by_head, of_cache, PartitionSpec(), heads),
        out_specs=(by_head, of_cache),
        check_vma=False,
    )(query, key, value, cache, paging, bias)
