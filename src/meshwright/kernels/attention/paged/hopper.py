"""Paged attention for decoding on Hopper GPUs, in Pallas's Mosaic GPU, which is experimental.

A block of threads takes one token, one key head, and one split of the sequence, so that a single sequence can occupy
the whole GPU (Dao et al. 2023, "Flash-Decoding"). While it multiplies four pages, the next four are copied in.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.kernels.attention.paged.pages import PAGE_TOKENS, KvCache, Paging
from meshwright.kernels.attention.plain import HIDDEN_SCORE, Pattern, soft_cap

_ROWS = 64  # The tensor cores' height. The queries that share a key head are padded to it.
_KEYS = 64
_PAGES = _KEYS // PAGE_TOKENS
_WANTED_BLOCKS = 128  # About one for each of an H100's processors.
_MOST_SPLITS = 16


def fits(generation: float, dtype: jnp.dtype, sharing: int, dim: int) -> bool:
    return int(generation) == 9 and dtype == jnp.bfloat16 and sharing <= _ROWS and dim in (64, 128, 256)


def attend_singles(query: jax.Array, cache: KvCache, paging: Paging, pattern: Pattern) -> jax.Array:
    """For the tokens of `paging.single_blocks`. Those that are not in use get zeros."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    num_tokens, _, dim = query.shape
    num_kv_heads = cache.keys.shape[1]
    num_splits = min(_MOST_SPLITS, max(1, _WANTED_BLOCKS // (num_tokens * num_kv_heads)))
    queries = query.reshape(num_tokens, num_kv_heads, -1, dim)
    sharing = queries.shape[2]
    queries = jnp.pad(queries, [(0, 0), (0, 0), (0, _ROWS - sharing), (0, 0)])

    _, slots, _, positions = paging.single_blocks.T
    first = jnp.maximum(positions - pattern.window + 1, 0) // _KEYS if pattern.window else jnp.zeros_like(positions)
    counts = positions // _KEYS + 1 - first
    edges = first[:, None] + counts[:, None] * jnp.arange(num_splits + 1)[None] // num_splits

    tiled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    pair_of_blocks = plgpu.SMEM((2, _KEYS, dim), query.dtype, transforms=tiled)
    grid = (num_tokens, num_kv_heads, num_splits)
    per_row = jax.ShapeDtypeStruct((*grid, _ROWS), jnp.float32)
    parts, tops, totals = plgpu.kernel(
        functools.partial(_attend_split, pattern),
        out_type=(jax.ShapeDtypeStruct((*grid, _ROWS, dim), jnp.float32), per_row, per_row),
        scratch_types=(
            plgpu.SMEM((_ROWS, dim), query.dtype, transforms=tiled),
            pair_of_blocks,
            pair_of_blocks,
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2 * _PAGES, num_barriers=2),
        ),
        grid=grid,
        grid_names=("token", "head", "split"),
    )(queries, *cache, paging.table[slots], positions, edges)

    parts, tops, totals = (each[:, :, :, :sharing] for each in (parts, tops, totals))
    fades = jnp.exp(tops - tops.max(2, keepdims=True))
    mixed = (parts * fades[..., None]).sum(2) / jnp.maximum((totals * fades).sum(2), 1e-30)[..., None]
    return mixed.reshape(query.shape).astype(query.dtype)


def _attend_split(pattern: Pattern, *references: Any) -> None:
    """Gives the weighted sum of the split's values, its highest score, and the sum of its weights."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    queries, keys, values, table, positions, edges, parts, tops, totals = references[:9]
    own_queries, own_keys, own_values, queries_arrived, pages_arrived = references[9:]
    token, head, split = (lax.axis_index(name) for name in ("token", "head", "split"))
    position = positions[token]
    first = edges[token, split]
    count = edges[token, split + 1] - first
    dim = own_queries.shape[1]

    def fetch(step: Any) -> None:
        @pl.when(step < count)
        def _() -> None:
            buffer = lax.rem(step, 2)
            for index in range(_PAGES):
                page = table[token, (first + step) * _PAGES + index]
                place = pl.ds(index * PAGE_TOKENS, PAGE_TOKENS)
                for cached, own in ((keys, own_keys), (values, own_values)):
                    plgpu.copy_gmem_to_smem(cached.at[page, head], own.at[buffer, place], pages_arrived.at[buffer])

    def take_block(step: Any, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        mixed, top, total = sums
        buffer = lax.rem(step, 2)
        plgpu.barrier_wait(pages_arrived.at[buffer])

        def product(left: Any, right: Any, width: int) -> jax.Array:
            def multiply(accumulator: Any) -> jax.Array:
                plgpu.wgmma(accumulator, left, right)
                return accumulator[...]

            return pl.run_scoped(multiply, plgpu.ACC((_ROWS, width), jnp.float32))

        scores = product(own_queries, own_keys.at[buffer].transpose((1, 0)), _KEYS)
        columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
        visible = pattern.sees(position, (first + step) * _KEYS + columns)
        scores = jnp.where(visible, soft_cap(scores, pattern.soft_cap), HIDDEN_SCORE)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights = jnp.exp(scores - lax.broadcast_in_dim(new_top, scores.shape, [0]))
        fade = jnp.exp(top - new_top)
        mixed *= lax.broadcast_in_dim(fade, mixed.shape, [0])
        mixed += product(weights.astype(own_values.dtype), own_values.at[buffer], dim)
        fetch(step + 2)
        return mixed, new_top, total * fade + weights.sum(axis=1)

    def filled(value: float, *shape: int) -> jax.Array:
        layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    plgpu.copy_gmem_to_smem(queries.at[token, head], own_queries, queries_arrived)
    fetch(jnp.int32(0))
    fetch(jnp.int32(1))
    plgpu.barrier_wait(queries_arrived)
    start = filled(0, _ROWS, dim), filled(HIDDEN_SCORE, _ROWS), filled(0, _ROWS)
    for result, sums in zip((parts, tops, totals), lax.fori_loop(0, count, take_block, start), strict=True):
        result[token, head, split] = sums
