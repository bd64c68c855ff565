"""Paged attention in plain XLA, for any device.

Queries are taken a tile at a time: one token when decoding, many in a prompt. A query block is the
part of a tile that belongs to one slot, and it needs one work item for each KV block that it can see. A loop takes a
fixed group of items a turn, for as many turns as there are items. So one compiled program serves every length, and
it costs the sum of the sequences' lengths, whatever the size of the cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshwright.kernels.attention.paged.pages import PAGE_TOKENS, KvCache, Paging, stored
from meshwright.kernels.attention.plain import HIDDEN_SCORE, Pattern, soft_cap
from meshwright.kernels.relative import DistanceBias, at_distances


class Blocking(NamedTuple):
    tile: int
    kv_block: int
    group: int


def blocking_for(platform: str) -> Blocking:
    """On a CPU a group's keys stay in the processor's cache. Elsewhere each turn of a loop is what costs."""
    return Blocking(16, 64, 16) if platform == "cpu" else Blocking(128, 256, 64)


def attend(
    query: jax.Array,
    key: jax.Array | None,
    value: jax.Array | None,
    cache: KvCache,
    paging: Paging,
    bias: DistanceBias | None,
    pattern: Pattern,
    blocking: Blocking,
    attend_singles: Callable[..., jax.Array] | None = None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, KvCache]:
    """`attend_singles` is a kernel for the tokens that decode, which leaves only prompts to the loop."""
    cache = stored(cache, key, value, paging)
    num_singles = len(paging.single_blocks)
    if attend_singles:
        mixed = attend_singles(query[:num_singles], cache, paging, pattern)
    else:
        singly = Blocking(1, blocking.kv_block, min(blocking.group, 4 * num_singles))
        mixed = _attend_blocks(query[:num_singles], cache, paging, paging.single_blocks, bias, sinks, pattern, singly)
    if paging.tile_blocks is not None:
        tiled = blocking._replace(tile=min(blocking.tile, len(query)))
        tiled = tiled._replace(group=min(blocking.group, max(2, len(query) // tiled.tile)))
        in_tiles = _attend_blocks(query, cache, paging, paging.tile_blocks, bias, sinks, pattern, tiled)
        mixed = in_tiles.at[:num_singles].add(mixed)
    return mixed, cache


def _attend_blocks(
    query: jax.Array,
    cache: KvCache,
    paging: Paging,
    blocks: jax.Array,
    bias: DistanceBias | None,
    sinks: jax.Array | None,
    pattern: Pattern,
    blocking: Blocking,
) -> jax.Array:
    """A softmax kept up to date item by item. Tokens outside these query blocks get zeros."""
    tile, kv_block, group = blocking
    _, num_kv_heads, _, dim = cache.keys.shape
    num_tiles = len(query) // tile
    queries = query.reshape(num_tiles, tile, num_kv_heads, -1, dim).swapaxes(1, 2)
    sharing = queries.shape[3]
    queries = queries.reshape(num_tiles, num_kv_heads, tile * sharing, dim)
    slots, positions = (
        jnp.repeat(each[: len(query)].reshape(num_tiles, tile), sharing, axis=1)
        for each in (paging.slots, paging.positions)
    )
    table = paging.table.reshape(len(paging.table), -1, kv_block // PAGE_TOKENS)

    block_tiles, block_slots, first, last = blocks.T
    last_kv_blocks = last // kv_block
    counts = last_kv_blocks + 1 - (jnp.maximum(first - pattern.window + 1, 0) // kv_block if pattern.window else 0)
    ends = jnp.cumsum(counts)

    def take_group(turn: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, mixed = sums
        items = turn * group + jnp.arange(group)
        real = items < ends[-1]
        items = jnp.minimum(items, ends[-1] - 1)
        block = (items[:, None] >= ends[None]).sum(1)
        tiles = block_tiles[block]
        slot = block_slots[block]
        kv_blocks = last_kv_blocks[block] + 1 + items - ends[block]
        pages = (table[slot, kv_blocks][:, None], jnp.arange(num_kv_heads)[None, :, None])
        keys = cache.keys[pages].reshape(group, num_kv_heads, kv_block, dim)
        values = keys if cache.values is None else cache.values[pages].reshape(keys.shape)

        key_positions = kv_blocks[:, None, None] * kv_block + jnp.arange(kv_block)[None, None]
        visible = (real[:, None] & (slots[tiles] == slot[:, None]))[:, :, None]
        visible = (visible & pattern.sees(positions[tiles][:, :, None], key_positions))[:, None]
        scores = jnp.einsum("ihqd,ihkd->ihqk", queries[tiles], keys, preferred_element_type=jnp.float32)
        scores = soft_cap(scores, pattern.soft_cap)
        if bias is not None:
            added = at_distances(bias, positions[tiles][:, ::sharing, None] - key_positions)
            added = added.reshape(num_kv_heads, sharing, group, tile, kv_block)
            scores += added.transpose(2, 0, 3, 1, 4).reshape(scores.shape)
        scores = jnp.where(visible, scores, HIDDEN_SCORE)

        owns = jnp.arange(num_tiles)[:, None] == tiles[None]
        new_top = jnp.maximum(top, jnp.where(owns[:, :, None, None], scores.max(-1)[None], HIDDEN_SCORE).max(1))
        probabilities = jnp.where(visible, jnp.exp(scores - new_top[tiles][..., None]), 0.0)
        parts = jnp.einsum(
            "ihqk,ihkd->ihqd", probabilities.astype(values.dtype), values, preferred_element_type=jnp.float32
        )
        by_tile = functools.partial(jnp.tensordot, owns.astype(jnp.float32), axes=1, precision="highest")
        fade = jnp.exp(top - new_top)
        return new_top, total * fade + by_tile(probabilities.sum(-1)), mixed * fade[..., None] + by_tile(parts)

    zeros = jnp.zeros(queries.shape[:3], jnp.float32)
    start = (zeros + HIDDEN_SCORE, zeros, jnp.zeros(queries.shape, jnp.float32))
    top, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // group), take_group, start)
    if sinks is not None:
        total += jnp.exp(jnp.tile(sinks.reshape(1, num_kv_heads, sharing), (1, 1, tile)) - top)
    mixed = (mixed / jnp.maximum(total, 1e-30)[..., None]).astype(query.dtype)
    return mixed.reshape(num_tiles, num_kv_heads, tile, sharing, dim).swapaxes(1, 2).reshape(query.shape)
