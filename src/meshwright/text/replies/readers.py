"""Reads the calls out of a block of them. Each reader gives names and arguments, or raises a ValueError."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from meshwright.text.replies.scanner import KEY, Scanner
from meshwright.text.replies.tools import Argument, Tool, type_name

Calls = Iterator[tuple[Any, Any]]
Reader = Callable[[Scanner, Mapping[str, Tool]], Calls]

NAME = r"([\w.-]+)"


def objects(text: Scanner, tools: Mapping[str, Tool]) -> Calls:
    """`{"name": ..., "arguments": ...}`, one after another or in a list."""
    while not text.ended:
        value = text.value()
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError("a call is not an object")
            arguments = call.get("arguments", call.get("parameters", {}))
            yield call.get("name"), Scanner(arguments).value() if isinstance(arguments, str) else arguments
        text.take("[;,]")


def name_then_object(head: str, tail: str = "") -> Reader:
    """`head` is a pattern whose last group is the name."""

    def read(text: Scanner, tools: Mapping[str, Tool]) -> Calls:
        while not text.ended:
            found = text.expect(head)
            yield found[found.lastindex or 0], text.value()
            text.expect(tail)

    return read


def python_calls(text: Scanner, tools: Mapping[str, Tool]) -> Calls:
    """`name(key=value)`, one after another or in a list."""
    text.take(r"\[")
    while not text.take(r"\]?\s*\Z"):
        yield text.expect(rf"{NAME}\(")[1], text.members("=", r"\)")
        text.take(",")


def tagged(head: str, argument: str, tail: str = "") -> Reader:
    """Each argument is between tags, and a text has no quotes. So only the schema tells `"1"` from `1`."""

    def read(text: Scanner, tools: Mapping[str, Tool]) -> Calls:
        while not text.ended:
            name = text.expect(head)[1]
            tool = tools.get(name, Tool(name, {}, False))
            arguments = {}
            while found := text.take(argument):
                arguments[found[1]] = _typed(found[2], tool.argument(found[1]))
            text.expect(tail)
            yield name, arguments

    return read


def _typed(text: str, argument: Argument) -> Any:
    if text in (argument.listed or ()):
        return text
    with contextlib.suppress(ValueError):
        scanner = Scanner(text)
        value = scanner.value()
        if isinstance(value, str):
            is_meant = not (argument.is_plain and argument.types)
        else:
            kinds = {type_name(value), "number"} if type_name(value) == "integer" else {type_name(value)}
            is_meant = "string" not in argument.types or not argument.types.isdisjoint(kinds)
        if scanner.ended and is_meant:
            return value
    return text


qwen_tags = tagged(f"<function={NAME}>", r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", "</function>")
glm_tags = tagged(NAME, r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", r"\Z")
mistral_calls = name_then_object(rf"(?:\[TOOL_CALLS\])?{NAME}(?:\[CALL_ID\]{KEY})?\[ARGS\]")
gemma_calls = name_then_object(f"call:{NAME}")
deepseek_calls = name_then_object(
    rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{NAME}\s*```json|{NAME}<｜tool▁sep｜>)",
    r"(?:```)?\s*" + re.escape("<｜tool▁call▁end｜>"),
)
