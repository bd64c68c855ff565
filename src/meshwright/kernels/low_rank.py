"""Adds to each row the product with its own low-rank adapter. The adapters lie one after another along `ranks`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from meshwright.kernels import native
from meshwright.kernels.grouped import owners, times_frozen
from meshwright.parallel.sharding import Execution

Spans = Int[Array, "rows 2"]  # Each row's first rank, and one past its last.


def in_span(spans: Spans, num_ranks: int) -> Bool[Array, "rows ranks"]:
    ranks = jnp.arange(num_ranks)[None]
    return (ranks >= spans[:, :1]) & (ranks < spans[:, 1:])


def add_low_rank(
    sums: Float[Array, "rows outputs"],
    rows: Float[Array, "rows inputs"],
    down: Float[Array, "ranks inputs"],
    up: Float[Array, "ranks outputs"],
    spans: Spans,
    execution: Execution,
) -> Float[Array, "rows outputs"]:
    """The plain path multiplies by all adapters and masks, which costs an accelerator little."""
    if execution.native_products and rows.dtype == jnp.float32:
        return native.call("add_low_rank", sums, sums, rows, down, up, spans, in_place={0: 0})
    return sums + jnp.where(in_span(spans, len(up)), rows @ down.T, 0) @ up


def add_low_rank_by_expert(
    sums: Float[Array, "rows outputs"],
    rows: Float[Array, "rows inputs"],
    down: Float[Array, "experts ranks inputs"],
    up: Float[Array, "experts ranks outputs"],
    spans: Spans,
    counts: Int[Array, " experts"],
    execution: Execution,
) -> Float[Array, "rows outputs"]:
    """The rows are sorted by expert, and `counts` says how many each has."""
    num_ranks = up.shape[1]
    if execution.native_products and rows.dtype == jnp.float32:
        spans += num_ranks * owners(counts, len(rows))[:, None]
        end_to_end = (each.reshape(-1, each.shape[-1]) for each in (down, up))
        return add_low_rank(sums, rows, next(end_to_end), next(end_to_end), spans, execution)
    low = times_frozen(rows, lambda experts: down[experts].mT, counts, execution)
    return sums + times_frozen(
        jnp.where(in_span(spans, num_ranks), low, 0), lambda experts: up[experts], counts, execution
    )
