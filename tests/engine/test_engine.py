"""The engine against the uncached forward pass, whatever else is in the batch or the KV cache."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright import MeshwrightError
from meshwright.engine import programs
from meshwright.engine.request import Request, Sampling
from meshwright.registry import deploy
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs
from tests.support.references import TOKENS
from tests.support.tpu import compile_step

SMALL_CACHE = 160
REQUESTS = st.builds(
    lambda shared, own, scored, **options: Request(
        TOKENS[:shared] + own, score_from=1 + shared // 2 if scored else None, ignore_stop_tokens=True, **options
    ),
    st.sampled_from([0, 15, 16, 33, 64, 100]),
    st.lists(st.integers(0, 3), min_size=1, max_size=20),
    st.booleans(),
    max_tokens=st.integers(0, 24),
    sampling=st.sampled_from([Sampling(0), Sampling(1), Sampling(1, top_p=0.8, frequency_penalty=1)]),
    seed=st.integers(0, 3),
)


def engine_for(folder):
    return deployed(folder).new_engine(4, SMALL_CACHE)


def ids(delta):
    return [each.id for each in delta.tokens]


def assert_right(folder, request, delta, tolerance=2e-5):
    tokens, read = [*request.prompt, *ids(delta)], delta.scores + delta.tokens
    first = request.score_from or len(request.prompt)
    assert len(delta.tokens) == min(request.max_tokens, 128 - len(request.prompt))
    assert [each.id for each in read] == tokens[first:]
    expected = uncached_logprobs(folder, tokens)[np.arange(first, len(tokens)) - 1, tokens[first:]]
    np.testing.assert_allclose([each.logprob for each in read], expected, atol=tolerance)


@settings(max_examples=25)
@given(st.lists(REQUESTS, min_size=1, max_size=7))
def test_a_crowd_in_a_small_cache_changes_no_reply(llama, requests):
    engine = engine_for(llama)
    for request, delta in zip(requests, engine.complete(requests), strict=True):
        assert_right(llama, request, delta)
        assert ids(delta) == ids(*engine_for(llama).complete([request]))
    assert (engine.busy, engine.cache_use) == (False, 0)


def test_a_job_that_is_put_back_for_want_of_pages_goes_on_where_it_was(llama):
    requests = [Request([each] * 9, 100, Sampling(1), seed=each, ignore_stop_tokens=True) for each in (5, 6, 7)]
    engine, put_back = engine_for(llama), False
    for _ in engine.stream(requests):
        put_back |= any(len(sequence.tokens) > 9 for sequence in engine.waiting)
    assert put_back
    for request, delta in zip(requests, engine.complete(requests), strict=True):
        assert_right(llama, request, delta)


def test_a_shared_prefix_and_a_reused_page_change_nothing(llama):
    engine, request = engine_for(llama), Request(TOKENS[:70], 8, ignore_stop_tokens=True)
    (cold,), (warm,) = engine.complete([request]), engine.complete([request])
    list(engine.complete([Request([9] * 120, 8), Request([8] * 120, 8)]))
    (evicted,) = engine.complete([request])
    assert [each.num_reused for each in (cold, warm, evicted)] == [0, 64, 0]
    for delta in (cold, warm, evicted):
        assert_right(llama, request, delta)


def test_texts_from_one_prompt_compute_it_once_and_differ(llama):
    request = Request(TOKENS[:70], 6, Sampling(1), seed=0, ignore_stop_tokens=True)
    deltas = list(engine_for(llama).complete([dataclasses.replace(request, variant=each) for each in range(3)]))
    assert [each.num_reused for each in deltas] == [0, 64, 64]
    assert len({tuple(ids(each)) for each in deltas}) == 3


def test_a_short_request_does_not_wait_for_a_long_one_and_leaving_frees_the_cache(llama):
    engine = engine_for(llama)
    stream = engine.stream([Request([5], count, ignore_stop_tokens=True) for count in (100, 2)])
    assert next(index for index, delta in stream if delta.finish_reason) == 1
    assert [len(sequence.tokens) for sequence in engine.running] == [3]
    stream.close()
    engine.step()
    assert (engine.busy, engine.cache_use) == (False, 0)


def test_the_next_step_is_queued_before_the_last_ones_token_is_read(llama, monkeypatch):
    engine, events = engine_for(llama), []

    def start(*step, real=engine.runner.start):
        events.append("start")
        wait = real(*step)
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(engine.runner, "start", start)
    request = Request(TOKENS[:14], 4, Sampling(1), seed=0, ignore_stop_tokens=True)
    assert_right(llama, request, *engine.complete([request]))
    assert events == ["start", *["start", "wait"] * 3, "wait"]


def test_a_token_fed_after_a_stop_spoils_neither_a_neighbour_nor_a_later_reply(llama):
    engine = engine_for(llama)
    long = Request(TOKENS[:10], 40, Sampling(1), seed=1, ignore_stop_tokens=True)
    (whole,) = engine.complete([long])
    for token in [each for each in whole.tokens[2:24] if each.text]:
        stopping = dataclasses.replace(long, stop=[token.text])
        cut, beside = engine.complete([stopping, long])
        assert (cut.finish_reason, ids(beside)) == ("stop", ids(whole))
        again = Request([*long.prompt, *ids(whole)], 2, ignore_stop_tokens=True)
        assert_right(llama, again, *engine.complete([again]))
    assert (engine.busy, engine.cache_use) == (False, 0)


def test_the_engine_outlives_an_interrupted_step(llama, monkeypatch):
    engine, request = engine_for(llama), Request(TOKENS[:20], 9, ignore_stop_tokens=True)
    bystander, real = engine.stream([request]), engine.runner.start
    next(bystander)

    def interrupted(*arguments):
        real(*arguments)  # The cache that it was given is now gone.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "start", interrupted)
        engine.step()
    with pytest.raises(MeshwrightError, match="interrupted"):
        list(bystander)
    assert_right(llama, request, *engine.complete([request]))


def test_a_step_updates_the_cache_in_place_and_does_no_work_for_its_size(llama):
    """By the compiler's own account."""
    deployment = deployed(llama)
    small, large = (
        compile_step(deployment.blueprint, deployment.placement.execution, shapes, 1).whole_step.memory_analysis()
        for shapes in (dataclasses.replace(engine_for(llama).shapes, num_pages=each) for each in (100, 100_000))
    )
    assert large.alias_size_in_bytes == 1000 * small.alias_size_in_bytes > 0
    assert large.temp_size_in_bytes == small.temp_size_in_bytes


def test_stages_of_layers_cover_every_layer_in_whole_periods():
    def lengths(num_layers, **more):
        return list(
            map(len, programs.stages(tiny.decoder_config(tiny.LLAMA | {"num_hidden_layers": num_layers} | more)))
        )

    assert (lengths(2), lengths(30), lengths(23)) == ([2], [5] * 6, [4] * 5 + [3])
    assert lengths(26, model_type="gemma3_text", head_dim=8) == [6, 6, 6, 6, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"), [("float32", None, 1e-4), ("bfloat16", None, 0.1), ("bfloat16", "int8", 0.1)]
)
def test_a_gpu_follows_the_uncached_model(tmp_path, dtype, quantize, tolerance):
    """With two stages, so that one captured graph is replayed on other buffers."""
    llama = tiny.save_model(tmp_path, tiny.LLAMA | {"num_hidden_layers": 8})
    engine = deploy(llama, platform="gpu", dtype=dtype, quantize=quantize).new_engine(4, 320)
    sampling = Sampling(1, top_k=50, top_p=0.9, presence_penalty=1)
    requests = [
        Request(TOKENS[:each], 9 + each % 7, sampling, 0, ignore_stop_tokens=True) for each in (1, 90, 40, 17, 99)
    ]
    for request, delta in zip(requests, engine.complete(requests), strict=True):
        assert_right(llama, request, delta, tolerance)


def test_a_model_that_is_dropped_frees_its_cache_and_weights_at_once(llama):
    deployment = deploy(llama)
    engine = deployment.engine(20, 1)
    list(engine.complete([Request([5], 3)]))
    held = [weakref.ref(each) for each in (engine.runner._caches[0].keys, engine.runner._weights[0])]
    gc.disable()
    try:
        del deployment, engine
        assert [each() is None for each in held] == [True, True]
    finally:
        gc.enable()
