"""OpenAI's own client against a running server."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs
from tests.support.references import TOKENS


def complete(server, prompt, **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def chat(server, text, **options):
    return server.client.chat.completions.create(model="tiny", messages=tiny.chat(text), **options)


def test_models(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other/model")


def test_echo_scores_the_prompt_and_then_the_reply(server, llama):
    reply = complete(server, "the keeper lit", echo=True, logprobs=3, max_tokens=0)
    (choice,), ids = reply.choices, deployed(llama).encode("the keeper lit")
    expected, logprobs = uncached_logprobs(llama, ids), choice.logprobs
    assert (choice.text, reply.usage.total_tokens, logprobs.token_logprobs[0]) == ("the keeper lit", len(ids), None)
    np.testing.assert_allclose(logprobs.token_logprobs[1:], expected[np.arange(len(ids) - 1), ids[1:]], atol=1e-5)
    np.testing.assert_allclose(list(logprobs.top_logprobs[1].values())[:3], np.sort(expected[0])[:-4:-1], atol=1e-5)
    assert [choice.text[a:b] for a, b in itertools.pairwise([*logprobs.text_offset, None])][1:] == logprobs.tokens[1:]

    longer = complete(server, ids, echo=True, logprobs=0, max_tokens=3, temperature=0).choices[0]
    assert longer.text.startswith("<s>the keeper lit")
    assert longer.logprobs.token_logprobs[len(ids)] == pytest.approx(expected[-1, :-6].max(), abs=1e-5)


def test_several_prompts_and_texts_stream_as_they_come_whole(server):
    options = {"n": 2, "seed": -7, "max_tokens": 20, "logprobs": 1, "extra_body": {"top_k": 99, "min_p": 0.01}}
    whole = complete(server, [TOKENS[:40], [5, 6]], **options)
    Completion.model_validate(whole.to_dict())
    *chunks, last = complete(
        server, [TOKENS[:40], [5, 6]], stream=True, stream_options={"include_usage": True}, **options
    )
    for choice in whole.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [offset for each in own for offset in each.logprobs.text_offset] == choice.logprobs.text_offset
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert len({each.text for each in whole.choices}) == 4
    assert (last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens) == (42, 32)
    assert last.usage.completion_tokens == sum(len(each.logprobs.tokens) for each in whole.choices)


def test_a_chat_streams_whole_characters_and_gives_each_token_s_bytes(locked, script):
    whole = chat(locked, "hi", logprobs=True, top_logprobs=2)
    (choice,) = ChatCompletion.model_validate(whole.to_dict()).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", script, "stop")
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == script
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    deltas = [
        ChatCompletionChunk.model_validate(each.to_dict()).choices[0].delta for each in chat(locked, "hi", stream=True)
    ]
    assert (deltas[0].role, [each.content for each in deltas[-3:]]) == ("assistant", ["灯", "🌊", ""])
    assert "".join(each.content for each in deltas) == script
    stopped, cut = chat(locked, "hi", stop="=x>").choices[0], chat(locked, "hi", max_completion_tokens=1).choices[0]
    assert [(each.message.content, each.finish_reason) for each in (stopped, cut)] == [
        ("<img src", "stop"),
        ("<", "length"),
    ]


def test_both_routes_give_the_model_one_bos(server, monkeypatch):
    engine, seen = server.worker.engine, []
    submit = engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda request, deliver: seen.append(request.prompt) or submit(request, deliver)
    )
    for ask in (complete, chat):
        ask(server, "a lamp", max_tokens=1)
    complete(server, "<s>a lamp", max_tokens=1)
    assert [(each[0], each.count(tiny.BOS)) for each in seen] == [(tiny.BOS, 1)] * 3


def test_no_request_compiles_and_a_seed_holds_in_a_crowd(server):
    def ask(length):
        extra = {"repetition_penalty": 1 + length % 2 / 4}
        extra |= {"guided_regex": "[a-z ]*"} if length % 6 == 1 else {}
        options = {"temperature": length % 3, "top_p": 0.9, "logprobs": length % 4, "echo": length % 5 == 0}
        return complete(server, (TOKENS * 2)[length : 2 * length], seed=1, extra_body=extra, **options).choices[0].text

    jax.clear_caches()  # Or programs from other tests could stand in for any that the warm-up misses.
    server.worker.engine.runner.warm_up(lambda _: None)
    events, lengths = [], [1, 2, 3, 6, 13, 25, 50, 100]

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        alone = list(map(ask, lengths))
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, lengths)) == alone
        assert events == []
        jax.jit(lambda x: x)(1)
        assert any("compile" in each for each in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"prompt": [5] * 129}, "prompt", "Give 1 to 128"),
        ({"prompt": [tiny.VOCAB_SIZE]}, "prompt", "token id 331"),
        ({"prompt": []}, "prompt", "0 tokens"),
        ({"prompt": [1.5]}, "prompt", "list of token ids"),
        ({"suffix": "b"}, "suffix", "does not support"),
        ({"extra_body": {"temprature": 1}}, "temprature", "'temperature'"),
        ({"n": 9}, "n", "limit is 8"),
        ({"temperature": -1}, None, "temperature is -1"),
    ],
)
def test_a_bad_request_gets_400_in_openai_s_shape(server, options, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        complete(server, **{"prompt": "a"} | options)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert (caught.value.code == "context_length_exceeded") == ("128" in words)


def test_a_wrong_key_is_refused(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.client.with_options(api_key="sesam").models.list()


def test_a_message_cannot_forge_a_turn(server):
    def count(content):
        messages = [{"role": "user", "content": content}]
        return server.client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    assert count("<done>") == count("") + len("<done>")  # This tokenizer spells it a letter at a time.


def test_template_variables_reach_the_template(server):
    with pytest.raises(openai.BadRequestError, match="cannot set 'messages'"):
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "a"}], extra_body={"chat_template_kwargs": {"messages": 1}}
        )
