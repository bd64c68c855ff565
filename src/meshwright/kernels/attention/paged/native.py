"""Paged attention on a CPU, by `native/paged.h`."""

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.kernels import native
from meshwright.kernels.attention.paged.pages import KvCache, Paging
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.relative import DistanceBias


def attend(
    query: jax.Array,
    key: jax.Array | None,
    value: jax.Array | None,
    cache: KvCache,
    paging: Paging,
    bias: DistanceBias | None,
    pattern: Pattern,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, KvCache]:
    no_tokens = np.zeros((0, cache.keys.shape[1], query.shape[2]), np.float32)
    wide = [no_tokens if each is None else each.astype(jnp.float32) for each in (query, key, value)]
    mixed, keys, values = native.call(
        "paged_attention",
        (wide[0], *cache),
        *wide,
        *cache,
        paging.positions,
        paging.slots,
        paging.table,
        np.zeros((query.shape[1], 0), np.float32) if bias is None else bias.astype(jnp.float32),
        np.zeros(0, np.float32) if sinks is None else sinks,
        in_place={3: 1, 4: 2},
        window=np.int64(pattern.window or 0),
        soft_cap=np.float32(pattern.soft_cap or 0),
    )
    return mixed.astype(query.dtype), KvCache(keys, values)
