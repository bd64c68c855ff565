"""The ways in which families write tool calls and reasoning, and which of them a chat template has."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshwright.text.replies import readers
from meshwright.text.replies.scanner import GEMMA_QUOTE, Scanner
from meshwright.text.replies.tools import Call, Tool, new_call

PYTHON_TAG = "<|python_tag|>"  # Llama may write this before a call.


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Members(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    key: str  # What comes before a value, with KEY for its name.
    after: str = ""
    between: str = ""
    quote: str | None = None  # Around a text, which is then not escaped. With None, a text is in JSON too.
    sorted: bool = False


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as `opening`, `first`, each `call` with `between` between them, `last` and `closing`.

    The parser cuts a block out at `opening` and `closing`, and hands it to `reader`, which is more lenient than that.
    """

    opening: str  # If this is empty, the calls are the whole answer.
    closing: str = ""  # If this is empty, they run to the end of the reply.
    call: str  # With NAME and ARGUMENTS.
    first: str = ""
    between: str | None  # None where a message holds only one call.
    last: str = ""
    members: Members | None = None
    reader: readers.Reader

    def frame(self, name: str) -> tuple[str, str]:
        """What comes before a call's arguments, and after."""
        before, after = self.call.split("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, calls: Sequence[Call]) -> str:
        written = [self._written(each["function"]["name"], each["function"]["arguments"]) for each in calls]
        return self.opening + self.first + (self.between or "").join(written) + self.last + self.closing

    def _written(self, name: str, arguments: Any) -> str:
        before, after = self.frame(name)
        members = self.members
        if not (members and isinstance(arguments, dict)):
            return before + as_json(arguments) + after

        def member(key: str, value: Any) -> str:
            text = as_json(value)
            if isinstance(value, str) and members.quote is not None:
                text = members.quote + value + members.quote
            return members.key.replace("KEY", key) + text + members.after

        keys = sorted(arguments) if members.sorted else arguments
        return before + members.between.join(member(key, arguments[key]) for key in keys) + after

    def read(self, block: str, tools: Mapping[str, Tool]) -> list[Call]:
        """Nothing, unless all of the block is calls."""
        try:
            found = list(self.reader(Scanner(block), tools))
            json.dumps(found, allow_nan=False)
        except (ValueError, RecursionError):
            return []
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in found):
            return []
        if not self.opening and any(name not in tools for name, _ in found):  # It is an answer in JSON.
            return []
        return [new_call(*each) for each in found]


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    answer: str = ""  # What comes before an answer that is not a call.


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_KEYWORDS = Members("KEY=", between=", ")
_TAGGED: Any = {"opening": "<tool_call>", "closing": "</tool_call>", "between": "</tool_call>\n<tool_call>"}
_LISTED: Any = {"first": "[", "between": ", ", "last": "]"}

HERMES = CallFormat(**_TAGGED, call=f"\n{_OBJECT}\n", reader=readers.objects)
QWEN = CallFormat(
    **_TAGGED,
    call="\n<function=NAME>\nARGUMENTS</function>\n",
    members=Members("<parameter=KEY>\n", "\n</parameter>\n", quote=""),
    reader=readers.qwen_tags,
)
GLM = CallFormat(
    **_TAGGED,
    call="NAME\nARGUMENTS",
    members=Members("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n", quote=""),
    reader=readers.glm_tags,
)
GLM_UNSPACED = dataclasses.replace(
    GLM,
    call="NAMEARGUMENTS",
    between="</tool_call><tool_call>",
    members=Members("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", quote=""),
)
GEMMA = CallFormat(
    opening="<|tool_call>",
    closing="<tool_call|>",
    call="call:NAME{ARGUMENTS}",
    between="<tool_call|><|tool_call>",
    members=Members("KEY:", between=",", quote=GEMMA_QUOTE, sorted=True),
    reader=readers.gemma_calls,
)
LLAMA = CallFormat(opening="", call='{"name": "NAME", "parameters": ARGUMENTS}', between=None, reader=readers.objects)
MISTRAL = CallFormat(
    opening="[TOOL_CALLS]", call="NAME[ARGS]ARGUMENTS", between="[TOOL_CALLS]", reader=readers.mistral_calls
)
MISTRAL_LIST = CallFormat(**_LISTED, opening="[TOOL_CALLS]", call=_OBJECT, reader=readers.objects)
GRANITE_3 = CallFormat(**_LISTED, opening="<|tool_call|>", call=_OBJECT, reader=readers.objects)
PHI = dataclasses.replace(GRANITE_3, closing="<|/tool_call|>")
DEEPSEEK = CallFormat(
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
    call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    between="",
    reader=readers.deepseek_calls,
)
DEEPSEEK_FENCED = dataclasses.replace(
    DEEPSEEK,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    between="\n",
)
LFM = CallFormat(
    **_LISTED,
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    call="NAME(ARGUMENTS)",
    members=_KEYWORDS,
    reader=readers.python_calls,
)
OLMO = CallFormat(
    opening="<function_calls>",
    closing="</function_calls>",
    call="NAME(ARGUMENTS)",
    between="\n",
    members=_KEYWORDS,
    reader=readers.python_calls,
)
HARMONY = CallFormat(  # gpt-oss's, which has a parser of its own.
    opening="<|channel|>commentary to=functions.",
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
    reader=readers.name_then_object(rf"{readers.NAME}.*?<\|message\|>"),
)

# A template has the first format whose marks are all in its source.
_CALL_MARKS = (
    (HARMONY, "<|channel|>", "<|message|>"),
    (GEMMA, "<|tool_call>"),
    (GLM, "</arg_key>\n<arg_value>"),
    (GLM_UNSPACED, "<arg_key>"),
    (QWEN, "<function=", "<parameter="),
    (HERMES, "<tool_call>"),
    (MISTRAL, "[TOOL_CALLS]", "[ARGS]"),
    (dataclasses.replace(MISTRAL_LIST, first=" ["), "[TOOL_CALLS] ["),
    (MISTRAL_LIST, "[TOOL_CALLS]"),
    (DEEPSEEK_FENCED, "<｜tool▁sep｜>", "```json"),
    (DEEPSEEK, "<｜tool▁sep｜>"),
    (LFM, "<|tool_call_start|>"),
    (OLMO, "<function_calls>"),
    (LLAMA, '"parameters": ', "ipython"),
    (PHI, "<|/tool|>"),
    (GRANITE_3, "<|tool_call|>"),
)
_REASONING_FORMATS = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)


def call_format(source: str, added_tokens: Collection[str]) -> CallFormat:
    """Some templates leave the writing of calls to the client. Then only the vocabulary shows the model's way."""
    for candidate, *marks in _CALL_MARKS:
        if all(mark in source for mark in marks):
            return candidate
    return next((each for each in (LFM, GRANITE_3) if each.opening in added_tokens and "tools" in source), HERMES)


def reasoning_format(source: str) -> ReasoningFormat | None:
    return next((each for each in _REASONING_FORMATS if each.opening.strip() in source or each.closing in source), None)


def marks_of(source: str, added_tokens: Collection[str]) -> str:
    """All the fixed texts that a model with this template writes around its reasoning and its calls, in one."""
    calls = call_format(source, added_tokens)
    members = [each for each in calls.members or () if isinstance(each, str)]
    around = [calls.opening, calls.closing, calls.call, calls.between or "", PYTHON_TAG]
    return "\0".join([*around, *members, *(reasoning_format(source) or ())])
