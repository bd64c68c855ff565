"""Guessing ahead changes the number of steps, and never the text. The `data` axis changes neither."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.engine.grammars.schemas import Structure
from meshwright.engine.ngram_drafter import _Lookback
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import Request, Sampling
from meshwright.registry import deploy
from tests.support import tiny
from tests.support.engines import deployed, puppet
from tests.support.references import TOKENS

SAMPLINGS = [Sampling(0), Sampling(0.1), Sampling(0.2, top_p=0.8), Sampling(0, frequency_penalty=0.05)]


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """The tests' Llama with noise, so that it is often right and often wrong."""

    def blur(weights):
        noise = np.random.default_rng(1)
        for array in weights.values():
            array += 0.005 * noise.standard_normal(array.shape)

    return tiny.save_model(tmp_path_factory.mktemp("draft"), tiny.LLAMA, edit=blur)


def eager(engine):
    """As if guesses cost next to nothing, as on an accelerator."""
    engine.speculation._cost = lambda num_tokens: 1 + num_tokens / 100
    engine.speculation.drafter.cost = 0
    return engine


def replies(engine, requests):
    return [([each.id for each in delta.tokens], delta.finish_reason) for delta in engine.complete(requests)]


def requests_for(deployment, seeds):
    pattern = ReplyOptions(Structure("regex", "([a-e]{1,3} ){9}", "regex"))
    return [
        deployment.prepare(TOKENS[: 3 + seed % 50], pattern if seed % 3 == 0 else ReplyOptions()).request(
            Request((), 10 + seed % 37, SAMPLINGS[seed % 4], seed, stop=["ee"])
        )
        for seed in seeds
    ]


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_greedy_seeded_and_constrained_replies_stay_as_they_were(llama, draft, kind):
    engine = eager(deployed(llama, speculate="ngram" if kind == "ngram" else draft).new_engine(4, 160))

    @settings(max_examples=20)
    @given(st.lists(st.integers(0, 999), min_size=1, max_size=5))
    def check(seeds):
        requests = requests_for(deployed(llama), seeds)
        assert replies(engine, requests) == replies(deployed(llama).new_engine(4, 160), requests)
        assert (engine.busy, engine.cache_use) == (False, 0)

    check()
    assert 50 < engine.speculation.num_right < engine.speculation.num_drafted


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(llama, temperature):
    engine = eager(deployed(llama, speculate=llama).new_engine(4, 320))
    requests = [Request(TOKENS[:each], 40, Sampling(temperature), 0, ignore_stop_tokens=True) for each in (70, 5)]
    replies(engine, requests)
    assert engine.speculation.num_right == engine.speculation.num_drafted > 50


def count_steps(engine, request):
    sizes = []
    start = engine.runner.start
    engine.runner.start = lambda chunks, size, positions: sizes.append(size) or start(chunks, size, positions)
    (reply,) = engine.complete([request])
    engine.runner.start = start
    return reply, sizes


def test_copying_takes_few_steps_and_new_text_takes_no_guesses(llama):
    deployment = deployed(llama, speculate="ngram")
    engine = deployment.new_engine(4, 160)
    text = tiny.prose(40)
    request = Request(deployment.encode(text), 60)
    with puppet(engine, lambda _: text):
        reply, sizes = count_steps(engine, request)
    assert reply.text == text
    assert len(sizes) < len(reply.tokens) / 3
    with puppet(engine, lambda _: "ABCDEFGHIJKLMNOPQRSTUVWXYZ"):
        assert set(count_steps(engine, request)[1][1:]) == {1}


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_the_search_finds_the_latest_of_the_longest_matches(tokens):
    search = _Lookback()
    search.update(tokens)
    ends = range(1, len(tokens))
    matches = [
        (length, end) for end in ends for length in range(1, end + 1) if tokens[end - length : end] == tokens[-length:]
    ]
    assert (search.match_length, search.source) == max(matches, default=(0, len(tokens)))


def test_a_draft_model_must_suit(llama, tmp_path):
    with pytest.raises(InputError, match="another vocabulary"):
        deploy(llama, speculate=tiny.save_model(tmp_path, tiny.LLAMA, style="metaspace"))
    with pytest.raises(InputError, match="takes ngram, or a draft model"):
        deploy(llama, speculate="./n-grm")


@pytest.mark.parametrize("mesh", ["data=2", "data=2,model=2"])
def test_each_replica_takes_its_own_requests_on_its_own_devices(llama, mesh):
    deployment = deploy(llama, mesh=mesh, cpu_devices=4 if "model" in mesh else 2)
    engine = deployment.new_engine(4, 160)
    requests = [Request(TOKENS[each : each + 9], 12, Sampling(0.3), each, ignore_stop_tokens=True) for each in range(6)]
    stream = engine.stream(requests)
    next(stream)
    assert [len(each.running) for each in engine.replicas] == [3, 3]
    stream.close()
    assert replies(engine, requests) == replies(deployed(llama).new_engine(4, 160), requests)
    first, second = (each.runner._weights[0].devices() for each in engine.replicas)
    assert first.isdisjoint(second)


def test_a_request_goes_to_the_replica_that_has_its_start(llama):
    engine = deploy(llama, mesh="data=2", cpu_devices=2).new_engine(4, 160)
    request = Request(TOKENS[:70], 1)
    list(engine.complete([dataclasses.replace(request, prompt=[5]), request]))
    assert [each.num_reused for each in engine.complete([request])] == [64]
