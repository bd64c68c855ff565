"""Recurrent states and the pages of windows, through crowds, preemption and shared prefixes."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.engine.pages import Pools
from meshwright.engine.placement import Placement
from meshwright.engine.request import Request, Sampling
from tests.engine.test_engine import REQUESTS, assert_right, engine_for, ids
from tests.support import tiny
from tests.support.published import PUBLISHED
from tests.support.references import TOKENS, small_model
from tests.support.steps import cpus


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("windowed"), "gemma3", sliding_window=20, num_hidden_layers=2)


def free_entries(pools):
    return [each.num_available for each in vars(pools).values()]


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_crowd_in_a_small_cache_changes_no_reply_and_leaves_nothing_held(request, kind):
    folder = request.getfixturevalue(kind)

    @settings(max_examples=15)
    @given(st.lists(REQUESTS, min_size=1, max_size=9))
    def check(requests):
        engine = engine_for(folder)
        for _ in range(2):  # The second time, the cache has their prefixes.
            for each, delta in zip(requests, engine.complete(requests), strict=True):
                assert_right(folder, each, delta)
        assert free_entries(engine.pools) == free_entries(Pools(engine.shapes))

    check()


def test_a_state_is_computed_again_after_preemption(hybrid):
    requests = [Request([each] * 9, 100, Sampling(1), seed=each, ignore_stop_tokens=True) for each in (5, 6, 7)]
    engine, put_back = engine_for(hybrid), False
    for _ in engine.stream(requests):
        put_back |= any(len(sequence.tokens) > 9 for sequence in engine.waiting)
    assert put_back
    for request, delta in zip(requests, engine.complete(requests), strict=True):
        assert_right(hybrid, request, delta)


def test_a_prefix_is_shared_where_a_snapshot_of_the_state_was_left(hybrid):
    def reused(engine, *requests):
        deltas = list(engine.complete(requests))
        for request, delta in zip(requests, deltas, strict=True):
            assert_right(hybrid, request, delta)
        return [delta.num_reused for delta in deltas]

    def parting(token):
        return Request(TOKENS[:50] + [token] * 20, 4, ignore_stop_tokens=True)

    engine = engine_for(hybrid)
    assert [reused(engine, parting(token)) for token in (5, 5, 6, 7)] == [[0], [64], [0], [48]]
    together = [Request(TOKENS[:50] + [token] * 3, 4, ignore_stop_tokens=True) for token in (5, 6)]
    assert reused(engine_for(hybrid), *together) == [0, 48]
    sampled = [dataclasses.replace(parting(5), sampling=Sampling(1), seed=0, variant=each) for each in range(3)]
    assert reused(engine_for(hybrid), *sampled) == [0, 64, 64]


def test_a_window_gives_back_the_pages_that_it_no_longer_sees(windowed):
    engine, request = engine_for(windowed), Request(TOKENS[:70], 50, ignore_stop_tokens=True)
    held = []
    for _ in engine.stream([request]):
        held.append([engine.shapes.num_pages - each for each in free_entries(engine.pools)[:2]])
    assert [max(each) for each in zip(*held, strict=True)] == [8, 3]
    (again,) = engine.complete([request])
    assert (again.num_reused, len(ids(again))) == (64, 50)
    assert_right(windowed, request, again)


@pytest.mark.parametrize(
    ("model_type", "bytes_per_token"),
    [("gpt_oss", 12 * 2 * 8 * 64 * 2), ("qwen3_next", 12 * 2 * 2 * 256 * 2), ("deepseek_v3", 61 * 576 * 2)],
)
def test_only_full_attention_makes_a_long_cache_grow(model_type, bytes_per_token):
    config = tiny.decoder_config({"model_type": model_type, **PUBLISHED[model_type].values})
    placement = Placement.choose(config, cpus(1, 2**42), None, "bfloat16", None)
    assert placement.cache_bytes(16, 2**17) - placement.cache_bytes(16, 2**16) == 2**16 * bytes_per_token


def test_a_batch_whose_states_do_not_fit_is_refused_with_one_that_does():
    config = tiny.decoder_config({"model_type": "qwen3_5_text", **PUBLISHED["qwen3_5_text"].values})
    placement = Placement.choose(config, cpus(1, 30 * 2**30), None, "bfloat16", None)
    with pytest.raises(InputError, match=r"states of 256 sequences(.|\n)*--max-batch 16"):
        placement.check_states_fit(256)
    placement.check_states_fit(16)
