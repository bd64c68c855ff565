"""Paged attention on TPUs, by JAX's ragged kernel, which is in Pallas and so is experimental.

It holds a layer's keys and values in one array, `[pages, page, 2 * kv_heads, dim]`, with each key beside its value.
"""

import jax
import jax.numpy as jnp

from meshwright.kernels.attention.paged.pages import KvCache, Paging, places
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.relative import DistanceBias

LANES = 128  # Each head is padded to a multiple of this.
_MOST_TABLE_ENTRIES = 2**17  # Half of the scalar memory.
_QUERY_BLOCK = 32
_PAGES_A_BLOCK = 16


def fits(generation: float, dtype: jnp.dtype, num_kv_heads: int) -> bool:
    """`num_kv_heads` are those of one device, which must fill whole tiles."""
    words = num_kv_heads * dtype.itemsize // 2
    return generation >= 4 and (words in (1, 2, 4) or words % 8 == 0)


def attend(
    query: jax.Array,
    key: jax.Array | None,
    value: jax.Array | None,
    cache: KvCache,
    paging: Paging,
    bias: DistanceBias | None,
    pattern: Pattern,
) -> tuple[jax.Array, KvCache]:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    assert bias is None
    num_tokens, _, dim = query.shape
    padding = [(0, 0), (0, 0), (0, -dim % LANES)]
    query = jnp.pad(query, padding)
    pages = cache.keys
    if key is not None and value is not None:
        both = jnp.pad(jnp.stack([key, value], axis=2).reshape(num_tokens, -1, dim), padding)
        pages = pages.at[places(paging, len(pages))].set(both, mode="drop")

    # A call's page table must fit in scalar memory, so with a long context it takes some of the slots at a time.
    num_slots, width = paging.table.shape
    group = min(num_slots, max(1, _MOST_TABLE_ENTRIES // width))
    num_used = paging.slots.max() + 1

    def attend_group(index: jax.Array, mixed: jax.Array) -> jax.Array:
        slots = index * group + jnp.arange(group)
        owns = paging.slots[None] == slots[:, None]
        first_token = owns.any(0).argmax()
        part = ragged_paged_attention(
            jnp.roll(query, -first_token, axis=0),
            pages,
            kv_lens=jnp.where(owns, paging.positions[None] + 1, 0).max(1),
            page_indices=paging.table[slots],
            cu_q_lens=jnp.cumulative_sum(owns.sum(1), include_initial=True),
            num_seqs=jnp.minimum(num_used - index * group, group)[None],
            sliding_window=pattern.window,
            soft_cap=pattern.soft_cap,
            num_kv_pages_per_block=min(width, _PAGES_A_BLOCK),
            num_queries_per_block=min(num_tokens, _QUERY_BLOCK),
        )
        return jnp.where(owns.any(0)[:, None, None], jnp.roll(part, first_token, axis=0), mixed)

    mixed = jax.lax.fori_loop(0, -(-num_used // group), attend_group, jnp.zeros_like(query))
    return mixed[..., :dim], cache._replace(keys=pages)
