"""Tools, structured replies, reasoning, responses, embeddings and adapters, through the clients that people use."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import meshwright
from meshwright.registry import deploy
from meshwright.serve.language import LanguageServer
from meshwright.serve.server import ServerSettings
from tests.serve.conftest import running
from tests.support import tiny
from tests.support.agents import WEATHER
from tests.support.references import TOKENS, require, torch_model
from tests.support.requests import answer, send

QUESTION = tiny.chat("Is it warm in Oslo and in Rome?")


class Verdict(pydantic.BaseModel):
    warm: bool


def create(server, messages=QUESTION, **options):
    return server.client.chat.completions.create(model="tiny", messages=messages, **options)


def test_a_loop_of_parallel_calls_with_reasoning(forecaster):
    first = create(forecaster, tools=[WEATHER])
    (choice,) = ChatCompletion.model_validate(first.to_dict()).choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", None, "I must ask.")
    assert [json.loads(each.function.arguments) for each in message.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens

    results = [
        {"role": "tool", "tool_call_id": each.id, "content": str(len(each.id) + n)}
        for n, each in enumerate(message.tool_calls)
    ]
    (last,) = create(forecaster, [*QUESTION, message, *reversed(results)], tools=[WEATHER]).choices
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "Degrees: 9, 10.", None)


def test_streamed_calls_add_up_to_the_same(forecaster):
    chunks = [
        ChatCompletionChunk.model_validate(each.to_dict()) for each in create(forecaster, tools=[WEATHER], stream=True)
    ]
    assert [call.index for each in chunks for call in each.choices[0].delta.tool_calls or ()] == [0, 1]
    with forecaster.client.chat.completions.stream(model="tiny", messages=QUESTION, tools=[WEATHER]) as stream:
        (choice,) = stream.get_final_completion().choices
    assert [each.function.parsed_arguments for each in choice.message.tool_calls] == [
        {"city": "Oslo"},
        {"city": "Rome"},
    ]
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I must ask.")


def test_the_choice_of_tools_and_of_reasoning(forecaster):
    def message(**options):
        return create(forecaster, tools=[WEATHER], **options).choices[0].message

    assert len(message(parallel_tool_calls=False).tool_calls) == 1
    assert len(message(tool_choice={"type": "function", "function": {"name": "weather"}}).tool_calls) == 1
    assert (message(tool_choice="none").tool_calls, message(tool_choice="none").content) == (None, "I cannot tell.")
    assert "reasoning_content" not in message(reasoning_effort="none").to_dict()


def test_a_call_that_is_cut_short_stays_text(forecaster):
    (choice,) = create(forecaster, tools=[WEATHER], reasoning_effort="none", max_tokens=20).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("<tool_call>\n{")


def test_a_random_model_is_held_to_a_format(server):
    options = {"model": "tiny", "seed": 0, "logit_bias": dict.fromkeys(map(str, spaces(server)), -20)}
    parsed = server.client.chat.completions.parse(messages=tiny.chat("a"), response_format=Verdict, **options)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    for extra, pattern in [
        ({"guided_regex": "[0-9]{3}"}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["x", "y"]}}, "x|y"),
    ]:
        assert re.fullmatch(
            pattern, server.client.completions.create(prompt="a", extra_body=extra, **options).choices[0].text
        )
    assert (
        create(server, tiny.chat("a"), response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content
        == "{"
    )


def spaces(server):
    return [token for token, text in enumerate(server.worker.engine.tokenizer.spell_all()) if text.isspace()]


def test_a_loop_through_responses(forecaster):
    tools = [{"type": "function", **WEATHER["function"]}]
    client = forecaster.client
    first = client.responses.create(model="tiny", input=QUESTION[0]["content"], instructions="Be brief.", tools=tools)
    assert [each.type for each in Response.model_validate(first.to_dict()).output] == [
        "reasoning",
        "function_call",
        "function_call",
    ]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "7"} for each in first.output[1:]]
    with client.responses.stream(model="tiny", input=[*QUESTION, *first.output, *results], tools=tools) as stream:
        text = "".join(each.delta for each in stream if each.type == "response.output_text.delta")
        assert text == stream.get_final_response().output_text == "Degrees: 7, 7."
    events = [
        each.to_dict() for each in client.responses.create(model="tiny", input=QUESTION, tools=tools, stream=True)
    ]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert client.responses.parse(model="tiny", input="Say it in JSON.", text_format=Verdict).output_parsed.warm
    cut = client.responses.create(model="tiny", input="Hello", max_output_tokens=16)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        16,
    )


@contextlib.contextmanager
def real_server():
    settings = ServerSettings("tiny", "127.0.0.1", 0, None, 4, 4, 2048, 10)
    with running(LanguageServer(deploy("ibm-granite/granite-4.0-350m"), settings)) as server:
        yield server


@pytest.fixture(scope="module", params=["scripted", pytest.param("real", marks=[pytest.mark.hub, pytest.mark.slow])])
def any_model(request):
    """The real one is Granite 4, which was trained to call tools."""
    if request.param == "scripted":
        yield request.getfixturevalue("forecaster")
        return
    with real_server() as server:
        yield server


ASKED = "What is the weather in Oslo?"
IN_JSON = "It is 31 degrees. Say in JSON whether it is warm."


def test_the_openai_client(any_model):
    client = any_model.client.chat.completions
    options = {"model": "tiny", "temperature": 0, "tools": [WEATHER]}
    with client.stream(messages=tiny.chat(ASKED), **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "31"}
    assert "31" in client.create(messages=[*tiny.chat(ASKED), message, result], **options).choices[0].message.content
    parsed = client.parse(model="tiny", temperature=0, messages=tiny.chat(IN_JSON), response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)


def weather(city: str) -> str:
    """Gives the weather in a city, in degrees."""
    return {"Oslo": "31"}[city]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(any_model, use_responses_api, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    tool = require("langchain_core.tools").tool(weather)
    model = require("langchain_openai").ChatOpenAI(
        model="tiny", base_url=f"{any_model.url}/v1", api_key="none", temperature=0, use_responses_api=use_responses_api
    )
    with_tools = model.bind_tools([tool])
    reply = with_tools.invoke(ASKED)
    assert "31" in with_tools.invoke([("user", ASKED), reply, *map(tool.invoke, reply.tool_calls)]).text
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Verdict, method=method).invoke(IN_JSON), Verdict)


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(any_model, api, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = require("agents")
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{any_model.url}/v1", api_key="none") as client:
            common = {
                "model": getattr(agents, api)("tiny", client),
                "model_settings": agents.ModelSettings(temperature=0),
            }
            streamed = agents.Runner.run_streamed(
                agents.Agent("a", tools=[agents.function_tool(weather)], **common), ASKED
            )
            async for _ in streamed.stream_events():
                pass
            typed = await agents.Runner.run(agents.Agent("b", output_type=Verdict, **common), IN_JSON)
            both = agents.Agent("c", tools=[agents.function_tool(weather)], output_type=Verdict, **common)
            return (
                streamed.final_output,
                typed.final_output,
                (await agents.Runner.run(both, ASKED, max_turns=3)).final_output,
            )

    with ThreadPoolExecutor(1) as thread:  # The browser's tests leave an event loop running in this one.
        text, *verdicts = thread.submit(asyncio.run, run()).result()
    assert "31" in text
    assert list(map(type, verdicts)) == [Verdict] * 2


def test_embeddings_are_transformers_pooled_states(server, llama):
    torch = require("torch")
    texts = [TOKENS[:100], TOKENS[:99], *([each] for each in range(5, 14))]  # More than the queue holds.
    with torch.no_grad():
        states = [torch_model(llama).model(torch.tensor([each])).last_hidden_state[0].numpy() for each in texts[:3]]
    for pooling, expected in [(None, [each.mean(0) for each in states]), ("last", [each[-1] for each in states])]:
        reply = server.client.embeddings.create(model="tiny", input=texts, extra_body={"pooling": pooling})
        expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        np.testing.assert_allclose([each.embedding for each in reply.data[:3]], expected, atol=1e-5)
        assert (len(reply.data), reply.usage.prompt_tokens) == (11, 208)
    (short,) = server.client.embeddings.create(model="tiny", input="a lamp", dimensions=5, encoding_format="float").data
    whole = meshwright.load(llama).embed(["a lamp"])[0, :5]
    np.testing.assert_allclose(short.embedding, whole / np.linalg.norm(whole), atol=1e-5)


def test_a_model_whose_tokenizer_ends_each_text_is_read_at_that_end(tmp_path):
    folder = tiny.save_model(tmp_path, tiny.LLAMA)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", tiny.EOS)]
    )
    backend.save(str(folder / "tokenizer.json"))
    model = meshwright.load(folder)
    np.testing.assert_allclose(model.embed(["a"]), model.embed([backend.encode("a").ids], pooling="last"), atol=1e-6)


def test_tokenize_gives_what_the_model_would_see(server):
    def post(path, body):
        return json.loads(answer(send(server.url, body, path))[1])

    counted = post("/tokenize", {"messages": tiny.chat("a")})
    assert (
        counted["count"] == len(counted["tokens"]) == create(server, tiny.chat("a"), max_tokens=1).usage.prompt_tokens
    )
    long = post("/tokenize", {"prompt": "灯" * 99})
    assert long["count"] > long["max_model_len"]
    assert post("/detokenize", {"tokens": long["tokens"][1:]}) == {"prompt": "灯" * 99}


def test_fields_that_change_nothing_are_taken(server):
    habits = {
        "user": "a",
        "store": False,
        "prompt_cache_retention": "24h",
        "verbosity": "medium",
        "reasoning_effort": "low",
    }
    habits |= {
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "tools": [],
        "extra_body": {"add_generation_prompt": True},
    }
    plain, usual = (create(server, tiny.chat("a"), seed=0, max_tokens=5, **each).choices[0] for each in ({}, habits))
    assert usual == plain


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format", "lacks its schema"),
        ("chat/completions", {"guided_json": '{"not": {}, "contains": {}}'}, "guided_json", "contains"),
        ("chat/completions", {"tools": [{"type": "web_search"}]}, "tools", "not a function"),
        ("chat/completions", {"tools": [{"name": "f", "input_schema": {}}]}, "tools", "no parameters"),
        (
            "chat/completions",
            {"tools": [WEATHER, {"name": "f", "strict": True, "parameters": {"not": {}, "if": {}}}]},
            "tools",
            "tool 'f'",
        ),
        ("chat/completions", {"tools": [WEATHER, WEATHER]}, "tools", "Two tools"),
        ("chat/completions", {"tools": [WEATHER], "tool_choice": "wether"}, "tool_choice", "'weather'"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("chat/completions", {"functions": [WEATHER]}, "functions", "as tools"),
        ("chat/completions", {"reasoning_effort": "hihg"}, "reasoning_effort", "'high'"),
        ("chat/completions", {"logit_bias": {"the": 1}}, "logit_bias", "token ids"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "not text"),
        ("responses", {"input": "a", "text": {"format": "json"}}, "text.format", "unknown type"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "limit is 2,048"),
        ("embeddings", {"input": "a", "dimensions": 49}, "dimensions", "only 48"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_field(server, path, body, param, words):
    status, text = answer(
        send(server.url, body | ({"messages": tiny.chat("a")} if "chat" in path else {}), f"/v1/{path}")
    )
    error = json.loads(text)["error"]
    assert (status, error["param"], words in error["message"]) == (400, param, True), error


def test_the_model_field_chooses_an_adapter_with_its_own_template(llama, tmp_path):
    (tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}Ahoy"))
    data = tiny.write_jsonl(
        tmp_path / "chats.jsonl", [{"messages": tiny.chat("a", tiny.prose(5, n))} for n in range(9)]
    )
    tiny.finetune(
        llama, data, tmp_path / "run", {"data.chat_template": str(tmp_path / "own.jinja")}, lora=2, lr=3e-2, seq_len=64
    )
    settings = ServerSettings("tiny", "127.0.0.1", 0, None, 4, 4, 160, 10)
    with running(LanguageServer(deploy(llama, adapters={"keeper": tmp_path / "run"}), settings)) as server:
        assert [each.id for each in server.client.models.list()] == ["tiny", "keeper"]
        for name, model in (("keeper", tmp_path / "run"), ("tiny", llama)):
            options = {"seed": 0, "temperature": 0.3, "max_tokens": 12}
            reply = server.client.chat.completions.create(model=name, messages=tiny.chat("a"), **options)
            assert (reply.model, reply.choices[0].message.content) == (
                name,
                meshwright.load(model).generate(tiny.chat("a"), **options).text,
            )
        with pytest.raises(openai.NotFoundError, match="tiny, keeper"):
            server.client.completions.create(model="keper", prompt="a")
