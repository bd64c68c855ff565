"""Replies that are held to a schema, a pattern or a choice, and biased ones."""

import json
import re

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest

from meshwright import InputError, LanguageModel
from meshwright.engine import runner
from meshwright.engine.grammars import matcher
from meshwright.engine.grammars.matcher import Matcher
from meshwright.engine.grammars.schemas import MAX_CHARS, Structure
from meshwright.engine.reply_options import ReplyOptions
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs

SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    {"type": "array", "items": {"enum": [1, "灯", None]}, "minItems": 1, "maxItems": 3},
    {"type": "integer", "minimum": -20, "maximum": 300, "multipleOf": 7},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "a format of the user's own", "maxLength": 2},
    {"properties": {"format": SHORT}, "required": ["format"], "type": "object", "additionalProperties": False},
    {"$defs": {"a": SHORT}, "anyOf": [{"$ref": "#/$defs/a"}, {"type": "boolean"}]},
]


@pytest.fixture
def model(llama):
    return LanguageModel(deployed(llama))


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_a_random_model_writes_what_fits_the_schema(model, schema):
    replies = list(model.generate_many(["a"], n=12, json_schema=schema, temperature=1, seed=0, max_tokens=120))
    finished = [each for each in replies if each.finish_reason == "stop"]
    assert len({each.text for each in finished}) >= 4
    for reply in finished:
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("day", ["2027-02-28", "2027-02-29", "2028-02-29", "1900-02-29", "2000-02-29", "2027-12-31"])
def test_a_date_is_one_that_the_calendar_has(llama, day):
    schema = {"type": "string", "format": "date"}
    deployment = deployed(llama)
    state = deployment.prepare("a", ReplyOptions(Structure("json_schema", schema, "s"))).grammar.matcher()
    ids = deployment.encode(f'"{day}"')[1:]
    assert (state.allowed_start(ids) == ids) == jsonschema.FormatChecker().conforms(day, "date")


def test_patterns_choices_and_pydantic_classes(model):
    class Lamp(pydantic.BaseModel, extra="forbid"):
        lit: bool

    def texts(**options):
        return {
            each.text for each in model.generate_many(["a"], n=30, temperature=2, seed=0, max_tokens=120, **options)
        }

    assert all(re.fullmatch(r"\d{2}/[é-ë]\w?", each, re.ASCII) for each in texts(regex=r"^\d{2}/[é-ë]\w?$"))
    assert texts(choices=["no", "no.", 'a "🌊"\n']) == {"no", "no.", 'a "🌊"\n'}
    replies = model.generate_many(
        ["a"], n=9, json_schema=Lamp, logit_bias=dict.fromkeys(model.encode(" ")[1:], -9), seed=0
    )
    assert {Lamp.model_validate_json(each.text).lit for each in replies if each.finish_reason == "stop"} == {
        True,
        False,
    }


def test_the_likeliest_allowed_token_is_taken_and_keeps_its_own_probability(model, llama):
    reply = model.generate("the", regex="[0-9]{9}", temperature=0, max_tokens=9)
    prompt = model.encode("the")
    expected = uncached_logprobs(llama, prompt + reply.tokens)[len(prompt) - 1 : -1]
    digits = np.array([model.encode(str(each))[-1] for each in range(10)])
    assert (reply.tokens, reply.finish_reason) == (digits[expected[:, digits].argmax(-1)].tolist(), "stop")
    np.testing.assert_allclose(reply.logprobs, expected[range(9), reply.tokens], atol=2e-5)


def test_a_mixed_batch_changes_no_reply(model):
    kinds = [{}, {"regex": "[a-z ]{30}"}, {"json_schema": SCHEMAS[0]}, {"logit_bias": {70: 3}}]
    kinds += [{"top_p": 0.8, "presence_penalty": 1, "regex": "[a-f]{20}"}]

    def streams():
        return [model.stream(tiny.prose(9, seed), seed=seed, max_tokens=30, **each) for seed, each in enumerate(kinds)]

    alone = ["".join(piece.text for piece in stream) for stream in streams()]
    together = streams()
    firsts = [next(stream).text for stream in together]
    assert [first + "".join(each.text for each in rest) for first, rest in zip(firsts, together, strict=True)] == alone


def test_a_mask_is_made_after_its_step_is_queued_and_before_the_next(model, llama, monkeypatch):
    events = []
    monkeypatch.setattr(runner, "bundle", lambda *given, real=runner.bundle: events.append("queue") or real(*given))
    monkeypatch.setattr(runner, "_tokens", lambda *given, real=runner._tokens: events.append("read") or real(*given))
    monkeypatch.setattr(Matcher, "mask", lambda *given, real=Matcher.mask: events.append("mask") or real(*given))
    model.generate("a", regex="[0-9]+x", max_tokens=3, logit_bias={model.encode("x")[-1]: -100})
    assert events == ["queue", *["mask", "queue", "read"] * 2, "mask", "read"]


def test_a_grammar_that_gives_up_is_an_error_for_its_reply_alone(llama, monkeypatch):
    monkeypatch.setattr(matcher, "_LIMITS", llguidance.LLParserLimits(max_lexer_states=400))
    model = LanguageModel(deployed(llama))
    beside = model.stream("a", max_tokens=120, logit_bias={70: 100})
    first = next(beside)
    with pytest.raises(InputError, match="could not be held to regex"):
        model.generate("a", regex="0(.*[a-m].{200}){20}1", max_tokens=120, temperature=1, seed=0)
    assert sum(len(each.tokens) for each in (first, *beside)) == 120


def test_biases_and_stop_tokens(model):
    plain = model.generate("the", temperature=0, max_tokens=5, logit_bias={tiny.EOS: -100, tiny.DONE: -100})
    assert model.generate("the", max_tokens=3, logit_bias={99: 100}).tokens == [99] * 3
    assert plain.tokens[0] not in model.generate("the", temperature=0, logit_bias={plain.tokens[0]: -100}).tokens
    stopped = model.generate("the", temperature=0, stop_token_ids=[plain.tokens[0]])
    assert (stopped.tokens, stopped.finish_reason) == ([], "stop")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, r"may overlap \(anyOf is\)\.\n"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"$ref": "https://schemas.example/a.json"}}, "schemas.example"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
        ({"json_schema": {"enum": ["a" * MAX_CHARS]}}, "at most 131,072"),
        ({"json_schema": nested(70)}, "more than 64 deep"),
        ({"json_schema": {"name": "string"}}, "names no type"),
        ({"json_schema": "{}"}, "not a JSON object"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "a/ | b\nstart: /("}, "unclosed group"),
        ({"choices": "yes"}, "list of texts"),
        ({"choices": ["a"], "regex": "a"}, "both regex and choices"),
        ({"logit_bias": {331: 1}}, "token id 331"),
        ({"logit_bias": {3: 101}}, "-100 to 100"),
        ({"stop_token_ids": [-1]}, "token id -1"),
        ({"tools": [{"name": "f"}]}, "is for a chat"),
        ({"adapter": "other"}, "no adapter 'other'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_done_is_refused_before_any_work(model, options, words):
    with pytest.raises(InputError, match=words):
        model.generate_many(["a"], **options)
