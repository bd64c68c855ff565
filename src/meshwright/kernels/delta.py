"""The gated delta rule (Yang et al. 2025). Each head keeps a matrix S, which every token fades, corrects and reads:

    S = exp(log_decay) S;  S = S + key (strength (value - S^T key))^T;  out = S^T query

`token_step` is that definition. In XLA, whole sequences go a chunk at a time: within a chunk, the corrections solve a
triangular system, so only the chunks follow one another. Either way, time grows linearly with length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.kernels.by_head import on_whole_sequences
from meshwright.kernels.grouped import owners
from meshwright.parallel.sharding import Axis, Execution

CHUNK_TOKENS = 64
_FORGOTTEN = 1e4  # A fading by this is to exactly zero.


class DeltaInputs(NamedTuple):
    """Each has an axis of features last, which for the two gates has one entry."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    strength: jax.Array


def token_step(state: Float[Array, "*heads key value"], token: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """The new state, and the output."""
    state *= jnp.exp(token.log_decay)[..., None]
    correction = token.strength * (token.value - (state * token.key[..., None]).sum(-2))
    state += token.key[..., None] * correction[..., None, :]
    return state, (state * token.query[..., None]).sum(-2)


@jax.named_scope("delta_rule")
def over_sequences(
    tokens: DeltaInputs, segments: Int[Array, "batch seq"], execution: Execution
) -> Float[Array, "batch seq heads value"]:
    """The arrays are `[batch, seq, heads, features]`. The state starts from zero in each segment."""
    return on_whole_sequences(_natively if execution.native else _in_chunks, tokens, segments, None, execution)


def _natively(*inputs: Any) -> jax.Array:
    """A CPU is quicker by the definition, with the state in its cache. A segment starts by fading that to nothing."""
    *arrays, segments, _ = inputs
    tokens = DeltaInputs(*(each.astype(jnp.float32) for each in arrays))
    starts = (segments != jnp.roll(segments, 1, axis=1))[:, :, None, None]
    out = _native_sequences(tokens._replace(log_decay=jnp.where(starts, -_FORGOTTEN, tokens.log_decay)))
    return out.astype(arrays[0].dtype)


@jax.custom_vjp
def _native_sequences(tokens: DeltaInputs) -> jax.Array:
    return native.call("delta_sequences", tokens.value, *tokens)


_native_sequences.defvjp(
    lambda tokens: (_native_sequences(tokens), tokens),
    lambda tokens, d_out: (DeltaInputs(*native.call("delta_gradients", tuple(tokens), *tokens, d_out)),),
)


class _ChunkTerms(NamedTuple):
    """All that does not depend on the state at the chunk's start."""

    corrections: jax.Array  # As they would be from a state of zero,
    correction_keys: jax.Array  # and the keys with which to take the real state's part out of them.
    faded_queries: jax.Array
    scores: jax.Array
    faded_keys: jax.Array
    kept: jax.Array  # Of that state, by the chunk's end.


def _prepare(tokens: DeltaInputs, segments: jax.Array) -> _ChunkTerms:
    """The arrays are `[..., tokens, features]`. Segment 0 is the one that the state belongs to."""
    query, key, value, log_decay, strength = tokens
    size = query.shape[-2]
    index = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (query.ndim - 2), size, 1), query.ndim - 2)
    elapsed = jnp.cumsum(log_decay, axis=-2)
    sees = (segments == segments.mT) & (index >= index.mT)
    fades = jnp.exp(jnp.where(sees, elapsed - elapsed.mT, -jnp.inf))
    kept = jnp.where(segments == 0, jnp.exp(elapsed), 0)

    overlaps = strength * (key @ key.mT) * fades  # The solver reads only what is below the diagonal.
    identity = jnp.broadcast_to(jnp.eye(size), overlaps.shape)
    inverse = jax.scipy.linalg.solve_triangular(overlaps, identity, lower=True, unit_diagonal=True) * strength.mT
    return _ChunkTerms(
        corrections=inverse @ value,
        correction_keys=(inverse * kept.mT) @ key,
        faded_queries=query * kept,
        scores=(query @ key.mT) * fades,
        faded_keys=key * fades[..., -1:, :].mT,
        kept=kept[..., -1:, :],
    )


def _chunk_step(state: jax.Array, chunk: _ChunkTerms) -> tuple[jax.Array, jax.Array]:
    corrections = chunk.corrections - chunk.correction_keys @ state
    out = chunk.faded_queries @ state + chunk.scores @ corrections
    return chunk.kept * state + chunk.faded_keys.mT @ corrections, out


def _in_chunks(*inputs: Any) -> jax.Array:
    *arrays, segments, _ = inputs
    tokens = DeltaInputs(*arrays)
    batch, seq, num_heads, value_dim = tokens.value.shape
    size = min(CHUNK_TOKENS, seq)

    def by_chunk(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -seq % size), (0, 0), (0, 0)])
        return padded.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    starts = by_chunk((segments != jnp.roll(segments, 1, axis=1))[:, :, None, None])
    wide = DeltaInputs(*(by_chunk(each).astype(jnp.float32) for each in tokens))
    chunks = _prepare(wide, jnp.cumsum(starts, axis=-2, dtype=jnp.int32))
    _, out = jax.lax.scan(_chunk_step, jnp.zeros((batch, num_heads, tokens.key.shape[-1], value_dim)), chunks)
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, num_heads, value_dim)[:, :seq].astype(tokens.value.dtype)


@jax.named_scope("delta_step")
def engine_step(
    tokens: DeltaInputs,
    states: Float[Array, "states heads key value"],
    spans: Int[Array, "slots 4"],
    split: Axis,
    execution: Execution,
) -> tuple[Float[Array, "tokens heads value"], Float[Array, "states heads key value"]]:
    """The arrays are `[tokens, heads, features]`, and `split` is how the states' heads divide between devices."""
    kernel = _native_step if execution.native else _plain_step
    if execution.mesh.size > 1:
        by_head = PartitionSpec(None, *execution.sharding(split).spec)
        specs = (by_head, by_head, PartitionSpec())
        kernel = jax.shard_map(kernel, mesh=execution.mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    out, states = kernel(DeltaInputs(*(each.astype(jnp.float32) for each in tokens)), states, spans)
    return out.astype(tokens.value.dtype), states


def _native_step(tokens: DeltaInputs, states: jax.Array, spans: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs = tokens.query, tokens.key, tokens.value, tokens.log_decay[..., 0], tokens.strength[..., 0]
    return tuple(native.call("delta_step", (tokens.value, states), *inputs, states, spans, in_place={5: 1}))


def _plain_step(tokens: DeltaInputs, states: jax.Array, spans: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes every sequence's first token at once, which is all when decoding, and then the rest by chunks."""
    first, count, read, written = spans.T
    num_tokens = len(tokens.query)
    before = jnp.where(read[:, None, None, None] < 0, 0, states[read])
    after, first_out = token_step(before, DeltaInputs(*(each[first] for each in tokens)))
    states = states.at[jnp.where(count > 0, written, len(states))].set(after, mode="drop")
    out = jnp.zeros_like(tokens.value).at[jnp.where(count > 0, first, num_tokens)].set(first_out, mode="drop")
    if num_tokens == 1:
        return out, states

    size = min(CHUNK_TOKENS, num_tokens)
    num_chunks = -(-(count - 1).clip(0) // size)
    slots = owners(num_chunks, len(spans) + num_tokens // size)

    def take_chunk(item: jax.Array, done: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, states = done
        slot = slots[item]
        offsets = 1 + (item - jnp.cumsum(num_chunks)[slot] + num_chunks[slot]) * size + jnp.arange(size)
        places = jnp.where(offsets < count[slot], first[slot] + offsets, num_tokens)
        own = DeltaInputs(*(each.at[places].get(mode="fill", fill_value=0).swapaxes(0, 1) for each in tokens))
        state, chunk_out = _chunk_step(states[written[slot]], _prepare(own, jnp.zeros((1, size, 1), jnp.int32)))
        return out.at[places].set(chunk_out.swapaxes(0, 1), mode="drop"), states.at[written[slot]].set(state)

    return jax.lax.fori_loop(0, num_chunks.sum(), take_chunk, (out, states))
