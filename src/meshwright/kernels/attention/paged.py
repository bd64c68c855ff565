"""Attention over a key-value cache that is held in pages, for a step that mixes many texts.

A step is one flat row of tokens. Each text in it has a *lane*, whose row of the page table says where its
keys and values lie. Queries are taken a *tile* at a time: one token when decoding, many in a prompt. A *run*
is the part of a tile that belongs to one lane, and it needs one *item* of work for each *span* of keys that
it can see. A loop takes a fixed group of items a turn, for as many turns as there are items. So one compiled
program serves every length, and it costs the sum of the texts' lengths, whatever the size of the cache.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.kernels.attention.plain import HIDDEN_SCORE, Pattern, soft_cap
from meshwright.kernels.relative import DistanceBias, at_distances
from meshwright.parallel.sharding import Axis, Execution

PAGE_TOKENS = 16


class KvCache(NamedTuple):
    """One layer's keys and values."""

    keys: Float[Array, "pages kv_heads page dim"]
    values: Float[Array, "pages kv_heads page dim"]


class Paging(NamedTuple):
    """Where a step's tokens belong. A run is (tile, lane, first position, last position), or all -1 if unused."""

    positions: Int[Array, " tokens"]
    lanes: Int[Array, " tokens"]  # -1 for padding.
    table: Int[Array, "lanes pages"]  # A whole number of spans wide.
    single_runs: Int[Array, "singles 4"]  # Their tokens come first in the step.
    tile_runs: Int[Array, "runs 4"] | None


class Blocking(NamedTuple):
    tile: int
    span: int
    group: int


def blocking_for(platform: str) -> Blocking:
    """On a CPU a group's keys stay in the processor's cache. Elsewhere each turn of a loop is what costs."""
    return Blocking(16, 64, 16) if platform == "cpu" else Blocking(128, 256, 64)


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
    """Stores the step's keys and values, and lets each token attend to its text so far."""
    kernel = functools.partial(_attend, pattern=pattern, blocking=blocking_for(execution.platform))
    if execution.mesh.size == 1:
        return kernel(query, key, value, cache, paging, bias)
    heads = execution.sharding(Axis("heads", key.shape[1])).spec
    by_head = PartitionSpec(None, *heads)
    return jax.shard_map(
        kernel,
        mesh=execution.mesh,
        in_specs=(by_head, by_head, by_head, by_head, PartitionSpec(), heads),
        out_specs=by_head,
        check_vma=False,
    )(query, key, value, cache, paging, bias)


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: KvCache,
    paging: Paging,
    bias: DistanceBias | None,
    pattern: Pattern,
    blocking: Blocking,
) -> tuple[jax.Array, KvCache]:
    page, offset = jnp.divmod(paging.positions, PAGE_TOKENS)
    page = jnp.where(paging.lanes < 0, len(cache.keys), paging.table[paging.lanes, page])
    # Indexing the heads too keeps the indexed axes leading, or XLA would transpose the whole cache.
    slots = (page[:, None], jnp.arange(key.shape[1])[None], offset[:, None])
    cache = KvCache(cache.keys.at[slots].set(key, mode="drop"), cache.values.at[slots].set(value, mode="drop"))

    num_singles = len(paging.single_runs)
    singly = Blocking(1, blocking.span, min(blocking.group, 4 * num_singles))
    mixed = _attend_runs(query[:num_singles], cache, paging, paging.single_runs, bias, pattern, singly)
    if paging.tile_runs is not None:
        tiled = blocking._replace(tile=min(blocking.tile, len(query)))
        tiled = tiled._replace(group=min(blocking.group, max(2, len(query) // tiled.tile)))
        mixed = _attend_runs(query, cache, paging, paging.tile_runs, bias, pattern, tiled).at[:num_singles].add(mixed)
    return mixed, cache


def _attend_runs(
    query: jax.Array,
    cache: KvCache,
    paging: Paging,
    runs: jax.Array,
    bias: DistanceBias | None,
    pattern: Pattern,
    blocking: Blocking,
) -> jax.Array:
    """A softmax kept up to date item by item. Tokens outside these runs get zeros."""
    (tile, span, group), (_, num_kv_heads, _, dim) = blocking, cache.keys.shape
    num_tiles = len(query) // tile
    queries = query.reshape(num_tiles, tile, num_kv_heads, -1, dim).swapaxes(1, 2)
    sharing = queries.shape[3]
    queries = queries.reshape(num_tiles, num_kv_heads, tile * sharing, dim)
    lanes, positions = (
        jnp.repeat(each[: len(query)].reshape(num_tiles, tile), sharing, axis=1)
        for each in (paging.lanes, paging.positions)
    )
    table = paging.table.reshape(len(paging.table), -1, span // PAGE_TOKENS)

    run_tiles, run_lanes, first, last = runs.T
    last_spans = last // span
    counts = last_spans + 1 - (jnp.maximum(first - pattern.window + 1, 0) // span if pattern.window else 0)
    ends = jnp.cumsum(counts)

    def take_group(turn: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, mixed = sums
        items = turn * group + jnp.arange(group)
        real, items = items < ends[-1], jnp.minimum(items, ends[-1] - 1)
        run = (items[:, None] >= ends[None]).sum(1)
        tiles, lane, spans = run_tiles[run], run_lanes[run], last_spans[run] + 1 + items - ends[run]
        pages = (table[lane, spans][:, None], jnp.arange(num_kv_heads)[None, :, None])
        keys, values = (each[pages].reshape(group, num_kv_heads, span, dim) for each in cache)

        key_positions = spans[:, None, None] * span + jnp.arange(span)[None, None]
        visible = (real[:, None] & (lanes[tiles] == lane[:, None]))[:, :, None]
        visible = (visible & pattern.sees(positions[tiles][:, :, None], key_positions))[:, None]
        scores = jnp.einsum("ihqd,ihkd->ihqk", queries[tiles], keys, preferred_element_type=jnp.float32)
        scores = soft_cap(scores, pattern.soft_cap)
        if bias is not None:
            added = at_distances(bias, positions[tiles][:, ::sharing, None] - key_positions)
            added = added.reshape(num_kv_heads, sharing, group, tile, span)
            scores += added.transpose(2, 0, 3, 1, 4).reshape(scores.shape)
        scores = jnp.where(visible, scores, HIDDEN_SCORE)

        owns = jnp.arange(num_tiles)[:, None] == tiles[None]
        new_top = jnp.maximum(top, jnp.where(owns[:, :, None, None], scores.max(-1)[None], HIDDEN_SCORE).max(1))
        odds = jnp.where(visible, jnp.exp(scores - new_top[tiles][..., None]), 0.0)
        parts = jnp.einsum("ihqk,ihkd->ihqd", odds.astype(values.dtype), values, preferred_element_type=jnp.float32)
        by_tile = functools.partial(jnp.tensordot, owns.astype(jnp.float32), axes=1, precision="highest")
        fade = jnp.exp(top - new_top)
        return new_top, total * fade + by_tile(odds.sum(-1)), mixed * fade[..., None] + by_tile(parts)

    zeros = jnp.zeros(queries.shape[:3], jnp.float32)
    start = (zeros + HIDDEN_SCORE, zeros, jnp.zeros(queries.shape, jnp.float32))
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // group), take_group, start)
    mixed = (mixed / jnp.maximum(total, 1e-30)[..., None]).astype(query.dtype)
    return mixed.reshape(num_tiles, num_kv_heads, tile, sharing, dim).swapaxes(1, 2).reshape(query.shape)
