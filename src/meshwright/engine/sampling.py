"""Chooses tokens on the device, each row with its own settings and its own random number.

Nothing is sorted, which is slow on a CPU and a TPU: the edge of a filter is found by bisection.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from meshwright.engine.request import MAX_ALTERNATIVES

Logits = Float[Array, "rows vocab"]
PerRow = Float[Array, " rows"]
_BLOCK = 128  # Every vocabulary is padded to a multiple of this.


class Settings(NamedTuple):
    temperature: PerRow
    top_k: PerRow
    top_p: PerRow
    min_p: PerRow
    uniform: PerRow
    forced: PerRow  # A token to score in place of drawing one, or -1.
    num_alternatives: PerRow
    filter_first: PerRow
    repetition_penalty: PerRow
    presence_penalty: PerRow
    frequency_penalty: PerRow
    prompt_length: PerRow


class Chosen(NamedTuple):
    ids: Int[Array, " rows"]
    logprobs: PerRow
    log_totals: PerRow
    top_ids: Int[Array, "rows alternatives"]
    top_logprobs: Float[Array, "rows alternatives"]


class Steering(NamedTuple):
    allowed: UInt32[Array, "rows words"]  # A bit for each token.
    biased: Int[Array, "rows biases"]  # Padded with ids past the vocabulary.
    biases: Float[Array, "rows biases"]

    def __call__(self, logits: Logits) -> Logits:
        logits = logits.at[jnp.arange(len(logits))[:, None], self.biased].add(self.biases, mode="drop")
        bits = self.allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]
        return jnp.where((bits & 1).reshape(logits.shape) == 1, logits, -jnp.inf)


def penalise(logits: Logits, history: Int[Array, "rows context"], wanted: Settings) -> Logits:
    """Repetition counts the prompt, as in transformers; presence and frequency do not, as in OpenAI's API."""
    repetition = wanted.repetition_penalty[:, None]
    in_reply = jnp.arange(history.shape[1])[None] >= wanted.prompt_length.astype(jnp.int32)[:, None]
    counts = jnp.zeros_like(logits).at[jnp.arange(len(logits))[:, None], history]
    seen = counts.max(jnp.ones(history.shape, logits.dtype), mode="drop") > 0
    times = counts.add(in_reply.astype(logits.dtype), mode="drop")
    logits = jnp.where(seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - wanted.presence_penalty[:, None] * jnp.sign(times) - wanted.frequency_penalty[:, None] * times


def choose(
    logits: Logits,
    settings: Float[Array, "settings rows"],
    history: Int[Array, "rows context"],
    num_spelled: int,
    steering: Steering | None = None,
) -> Chosen:
    """`settings` are the rows of a `Settings`. Ids from `num_spelled` on have no text, and are never drawn.

    `history` has the tokens of the rows that have penalties, and is padded with ids past the vocabulary.
    """
    wanted = Settings(*settings)
    has_penalties = (history[:, 0] < logits.shape[1]).any()
    steered = logits if steering is None else steering(logits)
    scores = jax.lax.cond(has_penalties, lambda: penalise(steered, history, wanted), lambda: steered)
    scores = jnp.where(jnp.arange(logits.shape[1])[None] < num_spelled, scores, -jnp.inf)
    likeliest = _likeliest(scores)
    samples = wanted.temperature > 0
    ids = jax.lax.cond(samples.any(), lambda: jnp.where(samples, _draw(scores, wanted), likeliest), lambda: likeliest)
    ids = jnp.where(wanted.forced >= 0, wanted.forced.astype(jnp.int32), ids)

    log_totals = jax.nn.logsumexp(logits, -1)
    blank = jnp.zeros((len(logits), MAX_ALTERNATIVES), jnp.int32)
    top_ids = jax.lax.cond(
        (wanted.num_alternatives > 0).any(), lambda: jax.lax.top_k(logits, MAX_ALTERNATIVES)[1], lambda: blank
    )
    logprobs = jnp.take_along_axis(logits, jnp.concatenate([ids[:, None], top_ids], 1), 1) - log_totals[:, None]
    return Chosen(ids, logprobs[:, 0], log_totals, top_ids, logprobs[:, 1:])


def _likeliest(scores: Logits) -> Int[Array, " rows"]:
    """The best block, and then the best in it: a CPU finds a maximum with vectors, but its index without."""
    blocks = scores.reshape(len(scores), -1, _BLOCK)
    block = blocks.max(-1).argmax(-1)
    return block * _BLOCK + blocks[jnp.arange(len(scores)), block].argmax(-1)


def _draw(scores: Logits, wanted: Settings) -> Int[Array, " rows"]:
    """Inverts the distribution: in order of likelihood under top-k or top-p, and otherwise in order of id."""
    gaps = jnp.abs(scores.max(-1, keepdims=True) - scores)
    ranks = jax.lax.bitcast_convert_type(gaps, jnp.int32)  # Positive floats sort as their bits do.
    probabilities = jnp.exp(-gaps / wanted.temperature.clip(1e-20, 1e20)[:, None])
    by_count = wanted.top_k > 0
    by_share = wanted.top_p < 1
    probabilities = jnp.where(
        ranks <= _edge(ranks, jnp.ones_like(probabilities), wanted.top_k, by_count), probabilities, 0.0
    )
    first = wanted.filter_first[:, None] > 0
    judged = jax.lax.cond(first.any(), lambda: jnp.where(first, jnp.exp(-gaps), probabilities), lambda: probabilities)
    probabilities = jnp.where(
        ranks <= _edge(ranks, judged, wanted.top_p * judged.sum(-1), by_share), probabilities, 0.0
    )
    probabilities = jnp.where(probabilities >= wanted.min_p[:, None], probabilities, 0.0)

    target = wanted.uniform * probabilities.sum(-1)
    in_order = by_count | by_share
    edge = jnp.minimum(
        _edge(ranks, probabilities, target, in_order), jnp.where(probabilities > 0, ranks, 0).max(-1, keepdims=True)
    )
    passed = in_order[:, None] & (ranks != edge)
    target -= jnp.where(passed & (ranks < edge), probabilities, 0.0).sum(-1)
    blocks = jnp.where(passed, 0.0, probabilities).reshape(len(probabilities), -1, _BLOCK)
    block, target = _first_past(blocks.sum(-1), target)
    return block * _BLOCK + _first_past(blocks[jnp.arange(len(probabilities)), block], target)[0]


def _edge(
    ranks: Int[Array, "rows vocab"], amounts: Logits, target: PerRow, applies: Bool[Array, " rows"]
) -> Int[Array, "rows 1"]:
    """The lowest rank up to which the amounts reach `target`; the highest of all where it does not apply."""

    def try_bit(index: jax.Array, edge: jax.Array) -> jax.Array:
        higher = edge | (1 << (30 - index))
        return jnp.where(jnp.where(ranks < higher[:, None], amounts, 0.0).sum(-1) < target, higher, edge)

    edge = jax.lax.fori_loop(0, jnp.where(applies.any(), 31, 0), try_bit, jnp.zeros(len(ranks), jnp.int32))
    return jnp.where(applies, edge, 2**31 - 1)[:, None]


def _first_past(probabilities: Float[Array, "rows choices"], target: PerRow) -> tuple[Int[Array, " rows"], PerRow]:
    """The choice on which `target` falls, and how far into it. Rounding never selects one without probability."""
    before = jnp.cumsum(probabilities, -1) - probabilities
    possible = probabilities > 0
    reached = jnp.where(possible & (before <= target[:, None]), jnp.arange(probabilities.shape[1])[None], 0).max(-1)
    index = jnp.maximum(reached, possible.argmax(-1))
    return index, target - before[jnp.arange(len(probabilities)), index]
