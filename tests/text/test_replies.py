"""Each format's parser and grammar, against what the family's published template writes."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.engine.grammars.schemas import Structure
from meshwright.engine.prompts import PromptEncoder
from meshwright.engine.reply_options import ReplyOptions
from meshwright.text.messages import Chat, read_messages
from meshwright.text.replies import formats
from meshwright.text.replies.dialect import Dialect
from meshwright.text.replies.parser import Parts, parser_for
from meshwright.text.replies.tools import checked_tools
from meshwright.text.tokenizer import Tokenizer
from tests.support import templates, tiny

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "near": {"$ref": "#/$defs/place"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["C", "F"]},
        "when": {"type": "string", "format": "date"},
    },
    "required": ["city", "days"],
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"at": {"type": "array", "items": {"type": "number"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "weather.now-v2"}},
]
ARGUMENTS = {"city": 'L\'Haÿ "灯" <b>', "code": "007", "days": 3, "exact": True, "near": {"at": [1.5, -2]}, "unit": "C"}
CALLS = [{"name": "weather", "arguments": ARGUMENTS}, {"name": "weather.now-v2", "arguments": {}}]
QUESTION = tiny.chat("Will it rain?")
WRITING = [name for name, (writes_calls, _) in templates.PUBLISHED.items() if writes_calls]
REASONING = [name for name, (_, reasons) in templates.PUBLISHED.items() if reasons]
FORMATS = {name: each for name, each in vars(formats).items() if isinstance(each, formats.CallFormat)}
ENDS = [
    "<|im_end|>",
    "</s>",
    "<|eot_id|>",
    "<turn|>",
    "<|tool_response>",
    "<|call|>",
    "<|return|>",
    "<｜end▁of▁sentence｜>",
]


@pytest.fixture(scope="session")
def encoder_for(tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")

    def make(name, marks_are_tokens=True):
        return PromptEncoder(Tokenizer(templates.folder_for(root, name, marks_are_tokens)), 1000, False)

    return make


def prepare(encoder, messages=QUESTION, **options):
    return encoder.prepare(messages, ReplyOptions(**options), 100_000)


def written(encoder, reply, **options):
    """The prompt, and what follows it when the template is given the reply too."""
    prepared = prepare(encoder, tools=TOOLS, **options)
    dialect = Dialect(encoder.tokenizer)
    chat = Chat(read_messages([*QUESTION, reply]), TOOLS, dialect.variables(options.get("reasoning_effort")))
    whole = encoder.tokenizer.chat.render(dialect.fitted(encoder.tokenizer.prepared(chat, False)))
    after_question = (text.partition("Will it rain?")[2] for text in (encoder.tokenizer.decode(prepared.ids), whole))
    prompt, whole = after_question
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).rstrip("\n")
    return prepared, next((text.removesuffix(end) for end in ENDS if text.endswith(end)), text)


def assistant(content="", calls=(), reasoning=None):
    listed = [{"id": f"call{number:05}", "function": each} for number, each in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed, "reasoning_content": reasoning}


def parsed(new_parser, pieces):
    parser = new_parser()
    parts = Parts.joined([*map(parser.add, pieces), parser.add("", is_last=True)])
    return parts.reasoning, parts.content, [each["function"] for each in parts.tool_calls]


def assert_reads(prepared, text, expected):
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:  # The first is a letter at a time.
        assert parsed(prepared.new_parser, pieces) == expected, pieces


def calls_for(encoder):
    return CALLS[:1] if Dialect(encoder.tokenizer).calls.between is None else CALLS


@pytest.mark.parametrize("name", WRITING)
def test_calls_come_back_from_a_published_template_however_they_are_cut(encoder_for, name):
    encoder = encoder_for(name)
    calls = calls_for(encoder)
    thought = "Let me\nthink <a bit." if name in REASONING else None
    said = "" if name.startswith(("llama", "gptoss", "gemma4")) else "I will <look."
    prepared, text = written(encoder, assistant(said, calls, thought), reasoning_effort="high" if thought else None)
    assert_reads(prepared, text, (thought or "", said, calls))


@pytest.mark.parametrize("name", sorted(set(REASONING) - {"gemma4"}))  # That one writes reasoning only beside calls.
def test_reasoning_comes_apart_from_the_answer(encoder_for, name):
    prepared, text = written(
        encoder_for(name), assistant("No: 1 < 2.", reasoning="Is it </ so?"), reasoning_effort="high"
    )
    assert_reads(prepared, text, ("Is it </ so?", "No: 1 < 2.", []))


@pytest.mark.parametrize("name", [*REASONING, "olmo3_think"])
def test_reasoning_can_be_switched_off(encoder_for, name):
    encoder = encoder_for(name)
    prepared = prepare(encoder, reasoning_effort="none")
    opening, closing, answer = Dialect(encoder.tokenizer).reasoning
    prompt = encoder.tokenizer.decode(prepared.ids)
    if name == "gemma4":  # It is asked to reason by a token at the start.
        assert "<|think|>" in encoder.tokenizer.decode(prepare(encoder, reasoning_effort="high").ids).removeprefix(
            prompt
        )
        assert "<|think|>" not in prompt
    else:
        assert prompt.rstrip().endswith(closing) or prepared.logit_bias == {
            encoder.tokenizer.added_tokens[opening]: -100
        }
    assert parsed(prepared.new_parser, [answer + "Yes."]) == ("", "Yes.", [])


@pytest.mark.parametrize("name", templates.PUBLISHED)
def test_every_template_shows_the_tools_the_calls_and_their_results(encoder_for, name, capsys):
    results = [{"role": "tool", "tool_call_id": f"call{each:05}", "content": f"Result{each}<done>"} for each in (1, 0)]
    encoder = encoder_for(name)
    ids = prepare(encoder, [*QUESTION, assistant("", CALLS), *results], tools=TOOLS).ids
    text = encoder.tokenizer.decode(ids)
    assert text.index("Forecasts.") < text.index("007") < text.index("Result0") < text.index("Result1")
    assert tiny.DONE not in ids
    assert "has no place" not in capsys.readouterr().err


def accepts(prepared, encoder, text):
    matcher = prepared.grammar.matcher()
    ids = [*encoder.tokenizer.encode_rendered(text, opening=False), tiny.EOS]
    return matcher.allowed_start(ids) == ids


# gpt-oss writes its calls otherwise than its template does. LFM2's has single quotes, where the grammar has JSON's.
@pytest.mark.parametrize("name", sorted(set(WRITING) - {"gptoss"}))
@pytest.mark.parametrize("marks_are_tokens", [True, False])
def test_the_grammar_allows_a_call_as_the_template_writes_it_and_no_wrong_one(encoder_for, name, marks_are_tokens):
    encoder = encoder_for(name, marks_are_tokens)
    thought = "Hm." if name in REASONING else None
    options = {"tool_choice": "required", "reasoning_effort": "high" if thought else None}
    arguments = {"city": "Oslo", "days": 3, "unit": "C"}

    def is_allowed(**changes):
        calls = [{"name": "weather", "arguments": arguments | changes}, *calls_for(encoder)[1:]]
        prepared, text = written(encoder, assistant("", calls, thought), **options)
        return accepts(prepared, encoder, text.replace("'", '"'))

    assert is_allowed()
    assert not any([is_allowed(days=10), is_allowed(unit="K"), is_allowed(zone=1)])


def wander(prepared, encoder, seed):
    """A reply of tokens drawn evenly from those that are allowed, with a taste for those that end a part."""
    chance = random.Random(seed)
    tokenizer = encoder.tokenizer
    matcher = prepared.grammar.matcher()
    spellings = tokenizer.spell_all()
    marks = set(encoder.compiler().markers.values())
    ending = {token for token, text in enumerate(spellings) if text in (b'"', b"]", b"}", b",") or token in marks}
    text = b""
    for _ in range(3000):
        bits = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")[: len(spellings)]
        allowed = np.flatnonzero(bits).tolist()
        if len(allowed) > 200 and not marks & set(allowed) and chance.random() < 0.3:
            in_value = text.rfind(b"<parameter=") > text.rfind(b"</parameter>")
            tokens = matcher.allowed_start(
                tokenizer.encode_rendered("\n</parameter>" if in_value else "</think>", False)
            )
        else:
            tokens = [
                chance.choice((chance.random() < 0.4 and [each for each in allowed if each in ending]) or allowed)
            ]
        for token in tokens:
            if token in tokenizer.stop_ids:
                return text.decode()
            text += spellings[token]
            if matcher.advance(token):
                return text.decode()
    return None


@pytest.mark.parametrize("name", templates.PUBLISHED)
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(encoder_for, name):
    encoder = encoder_for(name)
    prepared = prepare(encoder, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    texts = [text for seed in range(12) if (text := wander(prepared, encoder, seed))]
    assert len(texts) >= 6
    for text in texts:
        _, content, (call,) = parsed(prepared.new_parser, [text])
        assert (content, call["name"]) == ("", "weather"), text
        jsonschema.validate(call["arguments"], PARAMETERS, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "gptoss", "gemma4_v10", "llama3_1", "smollm2"])
def test_with_tools_and_a_schema_a_reply_is_a_call_or_fits_the_schema(encoder_for, name):
    encoder = encoder_for(name)
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    strict = [{"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "boolean"}}}}]
    prepared = prepare(encoder, tools=strict, structure=Structure("json_schema", schema, "s"), reasoning_effort="low")
    replies = [parsed(prepared.new_parser, [text]) for seed in range(40) if (text := wander(prepared, encoder, seed))]
    assert {bool(calls) for *_, calls in replies} == {True, False}
    for _, content, calls in replies:
        assert content == "" if calls else jsonschema.Draft202012Validator(schema).is_valid(json.loads(content))


@pytest.mark.parametrize(("name", "marks_are_tokens"), [("qwen3", True), ("qwen3", False), ("llama3_1", True)])
def test_a_strict_tool_leaves_the_model_free_to_talk(encoder_for, name, marks_are_tokens):
    encoder = encoder_for(name, marks_are_tokens)
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    prepared = prepare(encoder, tools=strict)
    write = Dialect(encoder.tokenizer).calls.write
    right, wrong = (write([{"function": {"name": "weather", "arguments": {"city": "A", "days": n}}}]) for n in (1, 0))
    before = "" if name == "llama3_1" else "<think>\nSo.\n</think>\n\nOne moment.\n"
    assert [accepts(prepared, encoder, each) for each in ("No.", before + right, before + wrong)] == [True, True, False]


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=8) | st.sampled_from(["1", "null", "'"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", sorted(FORMATS))
@given(st.dictionaries(st.sampled_from(["a", "from", "b-2"]), VALUES))
def test_a_format_reads_what_it_writes(name, arguments):
    format = FORMATS[name]
    types = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = checked_tools([{"name": "f", "parameters": {"properties": types}}])
    call = {"name": "f", "arguments": arguments}
    text = format.write([{"function": call}])
    assert parsed(lambda: parser_for(format)(format, tools), [text]) == ("", "", [call])


MARKS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    '{"name": "f"}',
    "<|message|>",
    "<|end|>",
    "to=functions.f",
]
SOUP = st.lists(st.sampled_from([*MARKS, "<|channel|>analysis", "[TOOL_CALLS]", "<", "{", " ", "\n", "f", "{}"]))


@pytest.mark.parametrize("name", ["HERMES", "GLM", "LLAMA", "MISTRAL_LIST", "HARMONY"])
@given(SOUP.map("".join), st.sampled_from(["start", "reasoning", "answer", "continuing"]))
def test_any_text_gives_the_same_parts_whole_and_a_letter_at_a_time(name, text, phase):
    def new_parser():
        format = FORMATS[name]
        return parser_for(format)(format, checked_tools([{"name": "f"}]), formats.reasoning_format("<think>"), phase)

    assert parsed(new_parser, text) == parsed(new_parser, [text])


@pytest.mark.parametrize(
    "text",
    [
        'So <tool_call>\n{"name": "weather", "arguments": {"city": "Os',
        "<tool_call>not JSON</tool_call> and more",
        '<tool_call>{"name": "weather", "arguments": {"days": 1e999}}</tool_call>',
        "<tool_call>" + "[" * 5000 + "</tool_call>",
        "  plain, with spaces around \n",
    ],
    ids=range(5),
)
def test_what_is_no_call_stays_in_the_content(encoder_for, text):
    assert parsed(prepare(encoder_for("qwen3"), tools=TOOLS).new_parser, text) == ("", text, [])


def test_a_bad_call_does_not_take_the_next_with_it(encoder_for):
    bad = "<tool_call>{bad}</tool_call>"
    text = bad * 5 + formats.HERMES.write([{"function": CALLS[1]}])
    assert_reads(prepare(encoder_for("qwen3"), tools=TOOLS), text, ("", bad * 5, CALLS[1:]))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4_7", "gemma4_v10"])
def test_a_tool_that_is_not_strict_keeps_its_arguments_when_the_calls_are_limited(encoder_for, name):
    encoder = encoder_for(name)
    prepared = prepare(encoder, tools=TOOLS, parallel_tool_calls=False, reasoning_effort="none")
    call = {"name": "weather", "arguments": {"city": "Oslo", "days": 99, "file-path": [1]}}
    text = Dialect(encoder.tokenizer).calls.write([{"function": call}])
    assert accepts(prepared, encoder, text)
    assert parsed(prepared.new_parser, text) == ("", "", [call])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"enum": ["none", "low"]}, {"type": "null"}]}, "none", "none"),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}, '"[1, 2]"', "[1, 2]"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "7", 7),
    ],
)
def test_an_untagged_value_is_read_as_its_grammar_meant_it(encoder_for, schema, text, expected):
    encoder = encoder_for("qwen3_coder")
    prepared = prepare(encoder, tools=[{"name": "f", "parameters": {"additionalProperties": schema}}], tool_choice="f")
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert accepts(prepared, encoder, reply)
    assert parsed(prepared.new_parser, reply)[2] == [{"name": "f", "arguments": {"a": expected}}]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"properties": {"a": {"type": "string", "not": {"const": "x"}}}}, "not"),
        ({"properties": {"first name": {}}}, "first name"),
        (
            {
                "properties": {f"a{n}": {"$ref": "#/$defs/a"} for n in range(99)},
                "$defs": {"a": {"enum": [*range(9999)]}},
            },
            "too large",
        ),
    ],
    ids=range(3),
)
def test_arguments_that_cannot_be_held_one_by_one_are_refused(encoder_for, parameters, words):
    with pytest.raises(InputError, match=words):
        prepare(encoder_for("gemma4_v10"), tools=[{"name": "f", "parameters": parameters}], tool_choice="f")


def test_an_argument_may_hold_the_closing_mark(encoder_for):
    call = {"name": "weather", "arguments": {"city": "</tool_call>"}}
    text = formats.HERMES.write([{"function": call}] * 2)
    assert_reads(prepare(encoder_for("qwen3"), tools=TOOLS), text, ("", "", [call, call]))


def test_a_last_message_is_continued_where_it_ends(encoder_for):
    encoder = encoder_for("qwen3")
    messages = [*QUESTION, {"role": "assistant", "content": "[true, "}]
    schema = Structure("json_schema", {"type": "array", "items": {"type": "boolean"}}, "s")
    prepared = prepare(encoder, messages, continue_final_message=True, structure=schema)
    assert encoder.tokenizer.decode(prepared.ids).endswith("[true, ")
    assert [accepts(prepared, encoder, each) for each in ("false]", "[false]")] == [True, False]
    with pytest.raises(InputError, match="Only an assistant's"):
        prepare(encoder, continue_final_message=True)


def test_gemma_4_is_given_arguments_as_an_object(encoder_for):
    _, text = written(encoder_for("gemma4"), assistant("", [{"name": "weather", "arguments": {"days": 1}}]))
    assert text == "<|tool_call>call:weather{days:1}<tool_call|>"
