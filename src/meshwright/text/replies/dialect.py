"""How one model is prompted for tool calls and reasoning.

Many templates have no place for a list of tools, for calls or for their results. What is missing is written into the
messages, in the model's own format if it has one, and otherwise in the most common.
"""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright.errors import InputError, OptionError
from meshwright.text.messages import Chat, Message
from meshwright.text.replies.formats import HARMONY, PHI, as_json, call_format, reasoning_format
from meshwright.text.replies.parser import Phase
from meshwright.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NO_REASONING = EFFORTS[:2]
_SWITCHES = ("enable_thinking", "thinking")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MARK = "MeshwrightMark"
_EXAMPLE = {"function": {"name": "the_name", "arguments": {"argument": "value"}}}


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.chat
        source = tokenizer.template_source or ""
        self.calls = call_format(source, tokenizer.added_tokens)
        self.reasoning = reasoning_format(source)

    def _shows_mark(self, *messages: Message, tool_name: str = "f") -> bool:
        schema = {"type": "object", "properties": {}, "required": []}
        tools = [{"type": "function", "function": {"name": tool_name, "description": "A tool.", "parameters": schema}}]
        with contextlib.suppress(InputError):
            return _MARK in self._template.render(self._template.adapted(Chat(list(messages), tools)))
        return False

    @functools.cached_property
    def _places(self) -> dict[str, bool]:
        """What the template has a place for."""
        user = {"role": "user", "content": "Hello"}

        def calling(name: str) -> Message:
            call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
            return {"role": "assistant", "content": "", "tool_calls": [call]}

        result = {"role": "tool", "tool_call_id": "a" * 9, "content": _MARK}
        tools = self._shows_mark(user, tool_name=_MARK)
        calls = self._shows_mark(user, calling(_MARK))
        return {
            "system": self._shows_mark({"role": "system", "content": _MARK}, user),
            "tools": tools,
            "calls": calls,
            # A template that prints any role says nothing of whether the model knows this one.
            "results": (tools or calls or self.calls is PHI) and self._shows_mark(user, calling("f"), result),
        }

    def variables(self, effort: str | None) -> dict[str, Any]:
        """Those of the template that set how much the model reasons."""
        if effort is None:
            return {}
        reasons = effort not in NO_REASONING
        wanted: dict[str, Any] = dict.fromkeys(_SWITCHES, reasons)
        if reasons or self.calls is HARMONY:
            wanted["reasoning_effort"] = effort if reasons else "low"
        return {name: value for name, value in wanted.items() if name in self._template.variables}

    def fitted(self, chat: Chat) -> Chat:
        """A prepared chat, with all of it where the template will show it."""
        messages = list(map(self._with_reasoning, chat.messages))
        if not (chat.tools or any("tool_calls" in each for each in messages)):
            return chat._replace(messages=messages)
        messages = list(map(_with_typed_calls, messages))
        if self.calls.between is None:
            messages = list(_one_call_at_a_time(messages))
        if not self._places["calls"]:
            messages = list(map(self._with_calls_in_content, messages))
        if not self._places["results"]:
            messages = list(_results_from_the_user(messages))
        if chat.tools and not self._places["tools"]:
            return Chat(self._with_tools(messages, chat.tools), None, chat.variables)
        return Chat(messages, chat.tools and list(map(self._described, chat.tools)), chat.variables)

    def _described(self, tool: Any) -> Any:
        """gpt-oss's template fails on a tool without a description."""
        function = tool.get("function") if self.calls is HARMONY and isinstance(tool, dict) else None
        return tool | {"function": {"description": "", **function}} if isinstance(function, dict) else tool

    def _with_reasoning(self, message: Message) -> Message:
        """Under the name by which this template reads it."""
        given = next((name for name in _REASONING_FIELDS if message.get(name)), None)
        wanted = next((name for name in ("reasoning_content", "thinking") if self._template.mentions(name)), None)
        if not (given and wanted) or wanted in message:
            return message
        others = {name: value for name, value in message.items() if name != given}
        if self.calls is HARMONY and "tool_calls" in message and message["content"]:  # It has one place for both.
            return others | {"content": f"{message[given]}\n\n{message['content']}"}
        return others | {wanted: message[given]}

    def _with_calls_in_content(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        content = "\n".join(filter(None, [message["content"], self.calls.write(message["tool_calls"])]))
        return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}

    def _with_tools(self, messages: list[Message], tools: list[Any]) -> list[Message]:
        if self.calls is PHI:
            first, *rest = self._instructed(messages, "")
            return [
                first
                | {
                    "tools": as_json([each.get("function", each) if isinstance(each, dict) else each for each in tools])
                },
                *rest,
            ]
        listed = "\n".join(map(as_json, tools))
        text = f"You can call these tools.\n<tools>\n{listed}\n</tools>\n"
        text += f"To call one, write:\n{self.calls.write([_EXAMPLE])}"
        return self._instructed(messages, text)

    def with_schema(self, messages: list[Message], schema: Any) -> list[Message]:
        """Unless it is told, a model that would answer in words finds only a call allowed, and calls for ever."""
        return self._instructed(messages, f"Once you have what you need, answer in JSON that fits: {as_json(schema)}")

    def _instructed(self, messages: list[Message], text: str) -> list[Message]:
        """In the system message, if the template has a place for one."""
        if self._places["system"] and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        first, *rest = messages
        parts = [first["content"], text] if first["role"] == "system" else [text, first["content"]]
        return [first | {"content": "\n\n".join(filter(None, parts))}, *rest]

    def prompt(self, chat: Chat, may_reason: bool, continues: bool) -> tuple[str, Phase]:
        """The text of a fitted chat, and where it leaves the model."""
        today = datetime.datetime.now()
        if continues:
            *earlier, last = chat.messages
            marked = chat._replace(messages=[*earlier, last | {"content": last["content"] + _MARK}])
            text, found, _ = self._template.render(marked, day=today).rpartition(_MARK)
            if last["role"] != "assistant" or "tool_calls" in last or not found:
                problem = "Only an assistant's message without tool calls can be continued."
                raise OptionError("continue_final_message", problem, "End the messages with one, or leave this out.")
            return text, "continuing"

        text = self._template.render(chat, prompt=True, day=today)
        if not self.reasoning:
            return text, "answer"
        opening, closing, _ = self.reasoning
        if self.calls is HARMONY:
            return (text, "start") if may_reason else (text + opening + closing, "answer")
        if text.rstrip().endswith(opening.rstrip()):
            spacing = text[len(text.rstrip()) :]
            return (text, "reasoning") if may_reason else (text + spacing + closing + 2 * spacing, "answer")
        return text, "answer" if text.rstrip().endswith(closing) or not may_reason else "start"

    def bias_against_reasoning(self) -> Mapping[int, float]:
        """For a model whose template has no switch."""
        token = self._tokenizer.added_tokens.get(self.reasoning.opening) if self.reasoning else None
        return {} if token is None else {token: -100.0}


def _with_typed_calls(message: Message) -> Message:
    calls = [call | {"type": "function"} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Turns parallel calls, and the results that follow them in order, into a turn for each."""
    index = 0
    while index < len(messages):
        message = messages[index]
        calls = message.get("tool_calls", ())
        results = [each for each in messages[index + 1 : index + 1 + len(calls)] if each["role"] == "tool"]
        if len(calls) < 2 or len(results) < len(calls):
            yield message
            index += 1
            continue
        for number, (call, result) in enumerate(zip(calls, results, strict=True)):
            yield ({"role": "assistant", "content": ""} if number else message) | {"tool_calls": [call]}
            yield result
        index += 1 + len(calls)


def _results_from_the_user(messages: list[Message]) -> Iterator[Message]:
    """In one turn with any words of the user's beside them, as some templates insist that turns alternate."""
    for is_users, group in itertools.groupby(messages, lambda each: each["role"] in ("tool", "user")):
        run = list(group)
        if is_users and any(each["role"] == "tool" for each in run):
            yield {"role": "user", "content": "\n".join(map(_as_users_text, run))}
        else:
            yield from run


def _as_users_text(message: Message) -> str:
    content = message["content"]
    return f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content
