"""Paged attention against the plain kernel, with each platform's blocking."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.engine.shapes import Chunk, Shapes
from meshwright.kernels.attention import paged
from meshwright.kernels.attention.plain import Pattern
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution

LENGTH, NUM_TEXTS, SIZE = 640, 5, 256
PAGES = np.random.default_rng(0).permutation(NUM_TEXTS * LENGTH // 16).reshape(NUM_TEXTS, -1)
QUERY, KEY, VALUE = (
    np.random.default_rng(n).standard_normal((NUM_TEXTS, LENGTH, heads, 8), np.float32)
    for n, heads in enumerate((4, 2, 2))
)
BIAS = np.random.default_rng(3).standard_normal((4, 128), np.float32)
ATTEND = jax.jit(paged.attend, static_argnums=(5, 6))


@functools.cache
def by_definition(pattern, biased):
    scores = np.einsum("tqhd,tkhd->thqk", QUERY, KEY.repeat(2, 2), optimize=True)
    scores = pattern.soft_cap * np.tanh(scores / pattern.soft_cap) if pattern.soft_cap else scores
    behind = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    probabilities = np.exp(scores + biased * BIAS[:, behind.clip(0, 127)]) * (
        (behind >= 0) & (behind < (pattern.window or LENGTH))
    )
    return np.einsum(
        "thqk,tkhd->tqhd", probabilities / probabilities.sum(-1, keepdims=True), VALUE.repeat(2, 2), optimize=True
    )


def stored(values, chunks):
    """What comes before each chunk, and rubbish everywhere else."""
    pages = np.full((PAGES.size, 16, 2, 8), 99, np.float32)
    for text, chunk in enumerate(chunks):
        before = np.arange(chunk.start)
        pages[PAGES[text, before // 16], before % 16] = values[text, before]
    return pages.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("platform", "pattern", "model"), [("cpu", Pattern(), 1), ("cpu", Pattern(70, 3.0), 2), ("tpu", Pattern(300), 1)]
)
@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, LENGTH - 51), st.sampled_from([1, 1, 2, 16, 37, 51])), min_size=1, max_size=5))
def test_any_mix_of_texts(platform, pattern, model, spans):
    chunks = [Chunk([0] * count, start, PAGES[text]) for text, (start, count) in enumerate(spans)]
    _, paging = Shapes(platform, NUM_TEXTS, LENGTH, PAGES.size).lay_out(chunks, SIZE)
    execution = Execution(build_mesh(MeshShape(model=model), jax.devices()[:model]), platform=platform)
    inputs = (each[paging.slots, paging.positions] for each in (QUERY, KEY, VALUE))
    cache, biased = paged.KvCache(stored(KEY, chunks), stored(VALUE, chunks)), model > 1
    mixed, _ = ATTEND(*inputs, cache, paging, pattern, execution, BIAS if biased else None)
    real = paging.slots >= 0
    np.testing.assert_allclose(
        np.asarray(mixed)[real], by_definition(pattern, biased)[paging.slots, paging.positions][real], atol=2e-5
    )
