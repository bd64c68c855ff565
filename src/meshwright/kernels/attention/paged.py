"""Paged attention (Kwon et al. 2023), for a step that mixes many sequences.

A step is one flat list of tokens. Each sequence in it has a slot, whose row of the page table says where its keys
and values lie. Queries are taken a tile at a time: one token when decoding, many in a prompt. A query block is the
part of a tile that belongs to one slot, and it needs one work item for each KV block that it can see. A loop takes a
fixed group of items a turn, for as many turns as there are items. So one compiled program serves every length, and
it costs the sum of the sequences' lengths, whatever the size of the cache.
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
    """Where a step's tokens belong. A query block is (tile, slot, first position, last position), or all -1."""

    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]  # -1 for padding.
    table: Int[Array, "slots pages"]  # A whole number of KV blocks wide.
    single_blocks: Int[Array, "singles 4"]  # Their tokens come first in the step.
    tile_blocks: Int[Array, "blocks 4"] | None


class Blocking(NamedTuple):
    tile: int
    kv_block: int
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
    """Stores the step's keys and values, and lets each token attend to its sequence so far."""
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
    page = jnp.where(paging.slots < 0, len(cache.keys), paging.table[paging.slots, page])
    # Indexing the heads too keeps the indexed axes leading, or XLA would transpose the whole cache.
    entries = (page[:, None], jnp.arange(key.shape[1])[None], offset[:, None])
    cache = KvCache(cache.keys.at[entries].set(key, mode="drop"), cache.values.at[entries].set(value, mode="drop"))

    num_singles = len(paging.single_blocks)
    singly = Blocking(1, blocking.kv_block, min(blocking.group, 4 * num_singles))
    mixed = _attend_blocks(query[:num_singles], cache, paging, paging.single_blocks, bias, pattern, singly)
    if paging.tile_blocks is not None:
        tiled = blocking._replace(tile=min(blocking.tile, len(query)))
        tiled = tiled._replace(group=min(blocking.group, max(2, len(query) // tiled.tile)))
        mixed = (
            _attend_blocks(query, cache, paging, paging.tile_blocks, bias, pattern, tiled).at[:num_singles].add(mixed)
        )
    return mixed, cache


def _attend_blocks(
    query: jax.Array,
    cache: KvCache,
    paging: Paging,
    blocks: jax.Array,
    bias: DistanceBias | None,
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
        keys, values = (each[pages].reshape(group, num_kv_heads, kv_block, dim) for each in cache)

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
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // group), take_group, start)
    mixed = (mixed / jnp.maximum(total, 1e-30)[..., None]).astype(query.dtype)
    return mixed.reshape(num_tiles, num_kv_heads, tile, sharing, dim).swapaxes(1, 2).reshape(query.shape)
