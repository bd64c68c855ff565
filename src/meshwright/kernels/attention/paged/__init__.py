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

__all__ = ["PAGE_TOKENS", "KvCache", "Paging", "attend", "attend_latents", "blocking_for", "cache_axes"]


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
    key: Float[Array, "tokens kv_heads dim"] | None,
    value: Float[Array, "tokens kv_heads dim"] | None,
    cache: KvCache,
    paging: Paging,
    pattern: Pattern,
    execution: Execution,
    bias: DistanceBias | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Float[Array, "tokens heads dim"], KvCache]:
    """Stores the step's keys and values, unless another layer has, and lets each token attend to its sequence so far.

    Only the loop and the native kernel take a bias or sinks.
    """
    if pattern.window and paging.window_table is not None:
        paging = paging._replace(table=paging.window_table)
    in_loop = functools.partial(loop.attend, blocking=blocking_for(execution.platform))
    kernels: dict[str, Callable[..., Any]] = {
        "loop": native.attend if execution.native else in_loop,
        "hopper": functools.partial(in_loop, attend_singles=hopper.attend_singles),
        "ragged": ragged.attend,
    }

    def kernel(*inputs: Any) -> tuple[jax.Array, KvCache]:
        *arrays, sinks = inputs
        return kernels[execution.paged_attention](*arrays, pattern, **({} if sinks is None else {"sinks": sinks}))

    if execution.mesh.size == 1:
        return kernel(query, key, value, cache, paging, bias, sinks)
    num_kv_heads = cache.keys.shape[2] // 2 if execution.paged_attention == "ragged" else cache.keys.shape[1]
    heads = execution.sharding(Axis("heads", num_kv_heads)).spec
    by_head = PartitionSpec(None, *heads)
    of_cache = PartitionSpec(None, None, *heads) if execution.paged_attention == "ragged" else by_head
    return jax.shard_map(
        kernel,
        mesh=execution.mesh,
        in_specs=(by_head, by_head, by_head, of_cache, PartitionSpec(), heads, heads),
        out_specs=(by_head, of_cache),
        check_vma=False,
    )(query, key, value, cache, paging, bias, sinks)


@jax.named_scope("attend_latents")
def attend_latents(
    query: Float[Array, "tokens heads dim"],
    latent: Float[Array, "tokens dim"],
    cache: Float[Array, "pages 1 page dim"],
    paging: Paging,
    execution: Execution,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "pages 1 page dim"]]:
    """As `attend`, where a token's one vector is the key and the value of all heads."""

    def kernel(query: jax.Array, latent: jax.Array, cache: Any, paging: Paging) -> tuple[jax.Array, jax.Array]:
        pages = KvCache._make((cache, None))
        blocking = blocking_for(execution.platform)
        mixed, pages = loop.attend(query, latent[:, None], None, pages, paging, None, Pattern(), blocking)
        return mixed, pages.keys

    if execution.mesh.size == 1:
        return kernel(query, latent, cache, paging)
    by_head = PartitionSpec(None, *execution.sharding(Axis("heads", query.shape[1])).spec)
    whole = PartitionSpec()
    specs = (by_head, whole, whole, whole)
    on_each = jax.shard_map(kernel, mesh=execution.mesh, in_specs=specs, out_specs=(by_head, whole), check_vma=False)
    return on_each(query, latent, cache, paging)
