"""Tool calls give the tokens that transformers gives for a clean chat, however the file spells them."""

import json
import os
from pathlib import Path

import pytest

from meshwright import InputError
from meshwright.data.text.packing import ID_BITS
from meshwright.text.tokenizer import CHATML, Tokenizer
from tests.support import tables, tiny
from tests.support.reading import notes, pieces, read, texts, trained_spans
from tests.support.references import require

TEMPLATE = CHATML.read_text().replace("<|im_start|>", "<turn>").replace("<|im_end|>", "<done>")
FUNCTIONS = [
    {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}},
    {"name": "wind", "parameters": {"type": "object", "properties": {"hour": {"type": "integer"}}}},
]
CALLS = [{"name": "tide", "arguments": {"port": "Wick"}}, {"name": "wind", "arguments": {"hour": 6}}]


def openai_chat(function, call):
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    messages = [{"role": "user", "content": "When?"}, calling, {"role": "tool", "content": "noon"}]
    messages.append({"role": "assistant", "content": "At noon."})
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def with_text_arguments(function, call):
    record = openai_chat(function, call | {"arguments": json.dumps(call["arguments"])})
    record["messages"][1]["content"] = None
    return record


def with_twice_encoded_arguments(function, call):
    return with_text_arguments(function, call | {"arguments": json.dumps(call["arguments"])})


def with_llamas_parameters(function, call):
    return openai_chat(function, {"name": call["name"], "parameters": call["arguments"]})


def langchain_chat(function, call):
    record = openai_chat(function, call)
    record["messages"][1]["tool_calls"] = [{"name": call["name"], "args": call["arguments"], "type": "tool_call"}]
    return record


def older_openai_chat(function, call):
    user, _, _, reply = openai_chat(function, call)["messages"]
    calling = {"role": "assistant", "function_call": call | {"arguments": json.dumps(call["arguments"])}}
    return {"messages": [user, calling, {"role": "function", "content": "noon"}, reply], "functions": [function]}


def sharegpt_chat(function, call):
    said = {"human": "When?", "function_call": json.dumps(call), "observation": "noon", "gpt": "At noon."}
    return {
        "conversations": [{"from": role, "value": text} for role, text in said.items()],
        "tools": json.dumps([function]),
    }


def records(spelling):
    return [spelling(function, call) for function, call in zip(FUNCTIONS, CALLS, strict=True)]


def check_against_transformers(part, folder, template):
    theirs = require("transformers").AutoTokenizer.from_pretrained(folder)
    for piece, clean in zip(pieces(part), records(openai_chat), strict=True):
        text = theirs.apply_chat_template(clean["messages"], clean["tools"], chat_template=template, tokenize=False)
        assert (piece & ID_BITS).tolist() == theirs.encode(text.rstrip(), add_special_tokens=False)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "spelling",
    [
        openai_chat,
        with_text_arguments,
        with_twice_encoded_arguments,
        with_llamas_parameters,
        langchain_chat,
        older_openai_chat,
        sharegpt_chat,
    ],
)
def test_every_spelling_of_a_call(llama, tmp_path, spelling, suffix):
    tokenizer = Tokenizer(llama, TEMPLATE)
    part = read(tables.save(tmp_path / f"a.{suffix}", records(spelling)), tokenizer, 512)
    calls = [f"<tool_call>\n{json.dumps(call)}\n</tool_call><done>" for call in CALLS]
    assert trained_spans(part, tokenizer) == [calls[0], "At noon.<done>", calls[1], "At noon.<done>"]
    check_against_transformers(part, llama, TEMPLATE)


@pytest.mark.parametrize("family", ["llama3_1", "qwen2_5", "qwen3"])
def test_with_the_stock_templates_that_trl_keeps(tmp_path, family):
    if "MESHWRIGHT_TEST_TRL" not in os.environ:
        pytest.skip("needs MESHWRIGHT_TEST_TRL, from: pip install --no-deps --target FOLDER trl")
    template = Path(os.environ["MESHWRIGHT_TEST_TRL"], "trl", "chat_templates", f"{family}.jinja").read_text()
    template = template.replace("<|im_end|>", "<done>").replace("<|eot_id|>", "<done>")
    folder = tiny.save_tokenizer(tmp_path / "model", template=template)
    part = read(tables.save(tmp_path / "a.parquet", records(sharegpt_chat)), Tokenizer(folder), 2048)
    check_against_transformers(part, folder, template)


def test_a_template_that_writes_arguments_as_they_come_is_given_json(llama, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    tokenizer = Tokenizer(llama, tiny.TEMPLATE.replace("<done>", f"{calls}<done>"))
    part = read(tables.save(tmp_path / "a.jsonl", records(openai_chat)[:1]), tokenizer)
    assert trained_spans(part, tokenizer)[0] == 'tide{"port": "Wick"}<done>'
    assert "leaves out the tools of 1 chat" in notes(part)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (tiny.TEMPLATE, "no place for tool calls"),
        (TEMPLATE.replace("in messages %}", "in messages if message.role != 'tool' %}"), "of the role 'tool'"),
    ],
    ids=["calls", "results"],
)
def test_what_a_template_would_drop_is_refused(llama, tmp_path, template, message):
    with pytest.raises(InputError, match=f"{message}.*\n.*data.chat_template=chatml"):
        read(tables.save(tmp_path / "a.jsonl", records(openai_chat)), Tokenizer(llama, template))


def test_arguments_that_are_not_json_are_refused(llama, tmp_path):
    record = openai_chat(FUNCTIONS[0], {"name": "tide", "arguments": '{"port": '})
    with pytest.raises(InputError, match="line 1: the arguments of the call to 'tide'"):
        read(tables.save(tmp_path / "a.jsonl", [record]), Tokenizer(llama, TEMPLATE))


def test_a_null_that_the_author_wrote_stays(llama, tmp_path):
    function = {"name": "tide", "parameters": {"properties": {"port": {"default": None}}}}
    record = openai_chat(function, {"name": "tide", "arguments": {"port": None}})
    tokenizer = Tokenizer(llama, TEMPLATE)
    (text,) = texts(read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer, 512), tokenizer)
    assert '{"default": null}' in text and '{"port": null}' in text


def test_a_stray_key_of_a_call_and_a_speakers_name_are_named(llama, tmp_path):
    record = openai_chat(FUNCTIONS[0], CALLS[0] | {"kwargs": {"a": 1}})
    record["messages"][0]["name"] = "Alice"  # The template has this word, for the function's.
    told = notes(read(tables.save(tmp_path / "a.jsonl", [record]), Tokenizer(llama, TEMPLATE), 512))
    assert "'kwargs' of 1 tool call" in told and "'name' of 1 message" in told


def test_the_results_of_parallel_calls_are_put_in_the_calls_order(llama, tmp_path):
    record = openai_chat(FUNCTIONS[0], CALLS[0])
    record["messages"][1]["tool_calls"] = [{"id": call["name"], "function": call} for call in CALLS]
    results = {"wind": "gale", "tide": "ebb"}
    record["messages"][2:3] = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results.items()]
    tokenizer = Tokenizer(llama, TEMPLATE)
    (text,) = texts(read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer, 1024), tokenizer)
    assert text.index("ebb") < text.index("gale")
