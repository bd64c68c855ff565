"""The KV cache's pages, and where a step's tokens belong in them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

PAGE_TOKENS = 16


class KvCache(NamedTuple):
    """One layer's keys and values, as the plain kernel lays them out. `cache_axes` tells how the others do."""

    keys: Float[Array, "pages kv_heads page dim"]
    values: Float[Array, "pages kv_heads page dim"]


class Paging(NamedTuple):
    """Where a step's tokens belong. A query block is (tile, slot, first position, last position), or all -1."""

    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]  # -1 for padding.
    table: Int[Array, "slots pages"]  # A whole number of KV blocks wide.
    single_blocks: Int[Array, "singles 4"]  # Their tokens come first in the step.
    tile_blocks: Int[Array, "blocks 4"] | None
    window_table: Int[Array, "slots pages"] | None = None  # Layers with a window have pages of their own.
    # For recurrent layers: a slot's first token, its number of tokens, the state that it reads (-1 at the start of a
    # sequence), and the state that it writes.
    spans: Int[Array, "slots 4"] | None = None
    adapters: Int[Array, " tokens"] | None = None  # Where a model has several: the one for each token, or 0 for none.


def places(paging: Paging, num_pages: int) -> tuple[jax.Array, jax.Array]:
    """Each token's page, and its place there. Padding gets a page past the last."""
    index, offset = jnp.divmod(paging.positions, PAGE_TOKENS)
    return jnp.where(paging.slots < 0, num_pages, paging.table[paging.slots, index]), offset


def stored(cache: KvCache, key: jax.Array | None, value: jax.Array | None, paging: Paging) -> KvCache:
    """With those of the two that are given."""
    page, offset = places(paging, len(cache.keys))
    # Indexing the heads too keeps the indexed axes leading, or XLA would transpose the whole cache.
    entries = (page[:, None], jnp.arange(cache.keys.shape[1])[None], offset[:, None])
    pairs = zip(cache, (key, value), strict=True)
    return KvCache(*(old if new is None else old.at[entries].set(new, mode="drop") for old, new in pairs))
