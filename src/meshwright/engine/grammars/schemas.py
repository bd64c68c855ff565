"""Checks what a reply is to be held to, and makes a user's JSON Schema ready for llguidance."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from meshwright.errors import OptionError
from meshwright.text.replies.tools import referent

MAX_CHARS = 2**17  # Of a schema as JSON text, of a pattern, of all choices, and of all constrained tools.
MAX_DEPTH = 64
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_VALUES = ("const", "enum", "default", "examples")  # These hold data, and no schemas.
_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # The keys in these are names, and no keywords.
_KEYWORDS = (
    *("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "required", "pattern"),
    *("$schema", "$id", "id", "$defs", "definitions", "title", "description", "additionalProperties", "format"),
)
# llguidance's dates have a 29 February in every year.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
# Without a bound, a small model may write white space for ever.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \t\n]{1,40}"}}


def check_size(option: str, value: Any, most_chars: int | None = MAX_CHARS) -> None:
    level = [value]  # All the values at one depth.
    for _ in range(MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [inner for container in containers for inner in container]
    if level:
        raise OptionError(option, f"The schema is nested more than {MAX_DEPTH} deep.", "Flatten it with $defs.")
    try:
        size = len(json.dumps(value, separators=(",", ":"), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise OptionError(
            option,
            f"The value of {option} is not JSON ({error}).",
            "Give it as dicts and lists, with a JSON Schema for each type.",
        ) from error
    if most_chars and size > most_chars:
        raise OptionError(option, f"The value of {option} has {size:,} characters.", f"Give at most {most_chars:,}.")


@dataclass(frozen=True)
class Structure:
    """What an answer must be. `option` is the name under which the user gave it."""

    kind: Literal["json_schema", "regex", "choices"]
    value: Any
    option: str

    @classmethod
    def one_of(cls, given: Mapping[str, tuple[Any, Any]]) -> Self | None:
        """`given` has a kind and a value for each option. The value is None where the option was left out."""
        structures = [cls(kind, value, option) for option, (kind, value) in given.items() if value is not None]
        if len(structures) > 1:
            first, second = (each.option for each in structures[:2])
            raise OptionError(second, f"A reply cannot be held to both {first} and {second}.", "Give one.")
        return structures[0] if structures else None

    def __post_init__(self) -> None:
        value = self.value
        if self.kind == "json_schema" and not isinstance(value, dict):
            fix = 'Give one such as {"type": "object"}. For a Python type, pass TypeAdapter(kind).json_schema().'
            raise OptionError(self.option, "The schema is not a JSON object.", fix)
        if self.kind == "json_schema" and value and value.keys().isdisjoint(_KEYWORDS):
            fix = 'Write it as in {"type": "object", "properties": {"name": {"type": "string"}}}.'
            raise OptionError(self.option, "The schema names no type, so it would allow any JSON.", fix)
        if self.kind == "regex" and not (isinstance(value, str) and value):
            raise OptionError(self.option, "The pattern is empty, or is not text.", "Give one such as [0-9]+.")
        if self.kind == "regex" and (len(value) - len(value.rstrip("\\"))) % 2:
            raise OptionError(self.option, "The pattern ends in a lone backslash.", "Double it, or leave it out.")
        is_texts = isinstance(value, list) and value and all(isinstance(each, str) and each for each in value)
        if self.kind == "choices" and not is_texts:
            raise OptionError(self.option, "The choices are not a list of texts, or one is empty.", "Give one or more.")
        check_size(self.option, value)


def whole(schema: dict[str, Any]) -> dict[str, Any]:
    return _cleaned(schema, str) | _OPTIONS


def part(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Of `root`, with those of its other parts to which it refers."""
    numbers: dict[str, int] = {}
    referents: list[Any] = []

    def renamed(reference: str) -> str:
        if reference not in numbers:
            if (found := referent(root, reference)) is None:
                return reference
            numbers[reference] = len(referents)
            referents.append(found)
        return f"#/$defs/{numbers[reference]}"

    own = _cleaned(schema if isinstance(schema, dict) else {}, renamed)
    definitions = {str(number): _cleaned(each, renamed) for number, each in enumerate(referents)}  # The list grows.
    return own | {"$defs": definitions} | _OPTIONS


def closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, unless its schema says that it does."""
    is_listed = "properties" in parameters and set(parameters.get("required", ())) <= parameters["properties"].keys()
    is_simple = parameters.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref"))
    return {"type": "object", **({"additionalProperties": False} if is_listed and is_simple else {}), **parameters}


def _cleaned(schema: Any, renamed: Callable[[str], str]) -> Any:
    """With each reference `renamed`, and without the formats that JSON Schema lets a reader ignore."""
    if isinstance(schema, list):
        return [_cleaned(each, renamed) for each in schema]
    if not isinstance(schema, dict):
        return schema
    cleaned: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str):
            cleaned[key] = renamed(value)
        elif key in _MAPS and isinstance(value, dict):
            cleaned[key] = {name: _cleaned(each, renamed) for name, each in value.items()}
        elif key != "x-guidance" and (key != "format" or value in _FORMATS):
            cleaned[key] = value if key in _VALUES else _cleaned(value, renamed)
    if cleaned.get("format") in ("date", "date-time"):
        cleaned.setdefault("pattern", _REAL_DAY)
    return cleaned
