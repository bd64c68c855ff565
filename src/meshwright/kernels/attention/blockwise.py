"""Attention a block of queries at a time, in plain XLA, for any device and dtype.

It skips the keys that no query of a block can see, which is nearly half of them, and keeps no scores
for the backward pass: it computes them again from each row's log-sum-exp (Dao et al. 2022).
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from meshwright.kernels.attention.plain import HIDDEN_SCORE, Pattern, soft_cap
from meshwright.kernels.attention.sinks import sink_gradients, with_sinks

_MIN_BLOCK = 128
_MAX_BLOCKS = 8  # Blocks are unrolled, so their number bounds the compile time.

_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv_heads dim"],
    value: Float[Array, "batch seq kv_heads dim"],
    segments: Int[Array, "batch seq"],
    pattern: Pattern,
    *,
    in_turn: bool,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads dim"]:
    """With `in_turn`, heads run one after another, so that their scores stay in a CPU's cache."""
    batch, seq, num_kv_heads, dim = key.shape

    def by_head(x: jax.Array) -> jax.Array:
        # The queries that share a key head become neighbouring rows of one matrix.
        return x.reshape(batch, seq, num_kv_heads, -1).swapaxes(1, 2).reshape(batch * num_kv_heads, -1, dim)

    # A query sees one unbroken range of keys, and two comparisons are cheaper than reading a mask.
    last = jnp.broadcast_to(jnp.arange(seq), segments.shape)
    first = first_keys(segments, pattern)
    ranges = jnp.repeat(jnp.stack([first, last], axis=-1), query.shape[2] // num_kv_heads, axis=1)
    heads = (by_head(query), by_head(key), by_head(value), jnp.repeat(ranges, num_kv_heads, axis=0))
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(num_kv_heads, -1, 1), (batch, seq, 1))  # For each query's row.
    out = _attend_heads(heads, sinks, pattern, in_turn)
    return out.reshape(batch, num_kv_heads, seq, -1).swapaxes(1, 2).reshape(query.shape)


def first_keys(segments: Int[Array, "batch seq"], pattern: Pattern) -> Int[Array, "batch seq"]:
    """The earliest key that each query sees."""
    own = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)
    first = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), own, 0), axis=1)
    return first if pattern.window is None else jnp.maximum(first, own - pattern.window + 1)


# One key head's queries, keys and values, and the first and last key that each query sees.
Head = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _blocks(head: Head, pattern: Pattern) -> Iterator[tuple[slice, slice, jax.Array, jax.Array]]:
    """For each block: its query rows, its keys, their scores, and which of those are visible."""
    query, key, _, ranges = head
    seq = key.shape[0]
    group = query.shape[0] // seq
    size = max(_MIN_BLOCK, -(-seq // _MAX_BLOCKS))
    for start in range(0, seq, size):
        stop = min(start + size, seq)
        first_key = 0 if pattern.window is None else max(0, start - pattern.window + 1)
        rows = slice(start * group, stop * group)
        keys = slice(first_key, stop)
        key_index = jnp.arange(first_key, stop)[None]
        visible = (key_index >= ranges[rows, :1]) & (key_index <= ranges[rows, 1:])
        yield rows, keys, soft_cap(_dot("qd,kd->qk", query[rows], key[keys]), pattern.soft_cap), visible


def _forward_head(head: Head, pattern: Pattern) -> tuple[jax.Array, jax.Array]:
    value = head[2]
    outs = []
    log_sums = []
    for _, keys, scores, visible in _blocks(head, pattern):
        scores = jnp.where(visible, scores, HIDDEN_SCORE)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        outs.append(_dot("qk,kd->qd", weights.astype(value.dtype), value[keys]) / total)
        log_sums.append(top + jnp.log(total))
    return jnp.concatenate(outs).astype(value.dtype), jnp.concatenate(log_sums)


def _backward_head(
    saved: tuple[Head, jax.Array, jax.Array, jax.Array], pattern: Pattern
) -> tuple[jax.Array, jax.Array, jax.Array]:
    head, out, log_sum, d_out = saved
    query, key, value, _ = head
    mean_pull = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1, keepdims=True)
    d_queries = []
    d_key = d_value = jnp.zeros(key.shape, jnp.float32)
    for rows, keys, scores, visible in _blocks(head, pattern):
        weights = jnp.where(visible, jnp.exp(scores - log_sum[rows]), 0.0)
        d_scores = weights * (_dot("qd,kd->qk", d_out[rows], value[keys]) - mean_pull[rows])
        if pattern.soft_cap is not None:
            d_scores *= 1 - jnp.square(scores / pattern.soft_cap)
        d_scores = d_scores.astype(key.dtype)
        margins = ((keys.start, key.shape[0] - keys.stop), (0, 0))
        d_queries.append(_dot("qk,kd->qd", d_scores, key[keys]))
        d_key += jnp.pad(_dot("qk,qd->kd", d_scores, query[rows]), margins)
        d_value += jnp.pad(_dot("qk,qd->kd", weights.astype(value.dtype), d_out[rows]), margins)
    return jnp.concatenate(d_queries).astype(key.dtype), d_key.astype(key.dtype), d_value.astype(key.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _attend_heads(heads: Head, sinks: jax.Array | None, pattern: Pattern, in_turn: bool) -> jax.Array:
    return _forward(heads, sinks, pattern, in_turn)[0]


def _forward(heads: Head, sinks: jax.Array | None, pattern: Pattern, in_turn: bool) -> tuple[jax.Array, tuple]:
    one = functools.partial(_forward_head, pattern=pattern)
    query, key, value = checkpoint_name(heads[:3], "attention")
    heads = (query, key, value, heads[3])
    out, log_sum = jax.lax.map(one, heads) if in_turn else jax.vmap(one)(heads)
    if sinks is not None:
        out, log_sum = with_sinks(out, log_sum, sinks)
    out, log_sum = checkpoint_name((out, log_sum), "attention")
    return out, (heads, out, log_sum, sinks)


def _backward(pattern: Pattern, in_turn: bool, saved: tuple, d_out: jax.Array) -> tuple:
    heads, out, log_sum, sinks = saved
    one = functools.partial(_backward_head, pattern=pattern)
    inputs = heads, out, log_sum, d_out
    gradients = jax.lax.map(one, inputs) if in_turn else jax.vmap(one)(inputs)
    return (*gradients, None), None if sinks is None else sink_gradients(out, log_sum, sinks, d_out)


_attend_heads.defvjp(_forward, _backward)
