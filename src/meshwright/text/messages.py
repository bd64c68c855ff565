"""Brings chats to the one shape that templates expect, from OpenAI's and ShareGPT's."""

import contextlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from meshwright.errors import InputError
from meshwright.io.account import is_empty, is_missing
from meshwright.io.json_stream import parse_cell

Message = dict[str, Any]

MAX_MESSAGES = 1000
MESSAGE_FIELDS = ("role", "content", "weight", "tool_calls", "tool_call_id")  # A template may read others too.
ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns that hold a call as JSON text.
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's word, Llama's, LangChain's and Anthropic's.
_SHAPE = 'Write each message as {"role": "user" or "assistant", "content": "..."}.'
_CALL_SHAPE = 'Write each call as {"function": {"name": "...", "arguments": {...}}}.'


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = MappingProxyType({})  # For the template, such as enable_thinking.


def read_messages(value: Any, roles: Mapping[str, str] = MappingProxyType({})) -> list[Message]:
    """`value` may be JSON text, from a table's cell. `roles` are the user's own names for roles."""
    if isinstance(value, str):
        value = parse_cell(value, "messages", f"{_SHAPE} From Python, fill a table's cell with json.dumps.")
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise InputError("the messages are not a list of objects.", _SHAPE)
    if len(value) > MAX_MESSAGES:
        raise InputError(f"the chat has {len(value):,} messages, and the limit is {MAX_MESSAGES:,}.", "Split it.")
    return _in_calling_order([_read_message(each, roles) for each in value])


def _in_calling_order(messages: list[Message]) -> list[Message]:
    """Most templates drop the ids of parallel calls, so only its place says which call a result answers."""
    for index, message in enumerate(messages):
        ids = [str(call.get("id")) for call in message.get("tool_calls", ())]
        following = slice(index + 1, index + 1 + len(ids))
        results = {str(each["tool_call_id"]): each for each in messages[following] if "tool_call_id" in each}
        if len(results) == len(ids) and results.keys() == set(ids):
            messages[following] = [results[each] for each in ids]
    return messages


def _read_message(given: Mapping[str, Any], roles: Mapping[str, str]) -> Message:
    message = {key.strip().lower(): value for key, value in given.items() if not is_missing(value)}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if isinstance(content, list) and all(
        isinstance(each, dict) and isinstance(each.get("text"), str) for each in content
    ):
        content = "".join(part["text"] for part in content)
    role = role.strip().lower() if isinstance(role, str) else None
    role = role and roles.get(role, _OTHER_ROLES.get(role, role))

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in _CALLING_ROLES:
        role = "assistant"
        if not calls:
            calls = content
            content = None
    if not is_empty(calls):
        message["tool_calls"] = _read_calls(calls)
    if content is None and (role == "assistant" or "tool_calls" in message):
        content = ""
    if role and isinstance(content, list):
        raise InputError(
            "a message's content is not text, but has other parts.", "Put calls in tool_calls; drop the rest."
        )
    if role == "tool" and isinstance(content, dict):
        raise InputError("a tool's result is an object, and a message's content is text.", "Write it as JSON text.")
    if not role or not isinstance(content, str | int | float):
        raise InputError("a message lacks a role, or its content is not text.", _SHAPE)
    return {"role": role, "content": str(content).lower() if isinstance(content, bool) else str(content), **message}


def _read_calls(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_cell(value, "tool calls", _CALL_SHAPE)
    calls = []
    for given in value if isinstance(value, list) else [value]:
        call = _as_function(given, ("id",))
        if call is None:
            raise InputError("a tool call names no function.", _CALL_SHAPE)
        function = dict(call["function"])
        spelling = next((key for key in _ARGUMENTS if not is_empty(function.get(key))), "arguments")
        arguments = function.pop(spelling, None) or {}
        # OpenAI stores them as JSON text, and some data sets encode that again. A model may also have written nonsense.
        with contextlib.suppress(InputError):
            while isinstance(arguments, str):
                arguments = parse_cell(arguments, "arguments", _CALL_SHAPE)
        calls.append(call | {"function": function | {"arguments": arguments}})
    return calls


def _as_function(value: Any, outer: tuple[str, ...] = ()) -> dict[str, Any] | None:
    """A call or a tool inside OpenAI's envelope, which older files lack. None if it has no name."""
    if isinstance(value, dict) and "function" not in value:
        inner = {key: each for key, each in value.items() if key not in ("type", *outer)}
        value = {**{key: value[key] for key in outer if key in value}, "type": "function", "function": inner}
    is_named = isinstance(value, dict) and isinstance(value["function"], dict)
    return value if is_named and isinstance(value["function"].get("name"), str) else None


def read_tools(value: Any) -> list[Any] | None:
    fix = "Write them as a list of function schemas."
    if isinstance(value, str):
        value = parse_cell(value, "tools", fix)
    if is_empty(value):
        return None
    tools = value if isinstance(value, list) else [value]
    tools = [parse_cell(each, "tools", fix) if isinstance(each, str) else each for each in tools]
    return [_as_function(tool) or tool for tool in map(_without_nulls, tools)]


def _without_nulls(schema: Any) -> Any:
    """JSON that was saved from a table keeps the table's padding. A schema has few places where null means null."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const") and not isinstance(value, dict) else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
