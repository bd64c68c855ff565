"""The tools that a reply may call, and what their schemas say of each argument."""

import secrets
import string
from dataclasses import dataclass
from typing import Any

from meshwright.errors import OptionError
from meshwright.text.messages import read_tools

MAX_TOOLS = 128
_ID_LENGTH = 9  # Mistral's templates take no other.
_MOST_LINKS = 16  # That are followed from one argument's schema, through $ref and anyOf.
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength", "allOf")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_SHAPE = 'Write each as {"type": "function", "function": {"name": "...", "parameters": {...}}}.'

Call = dict[str, Any]  # In OpenAI's shape, but with its arguments as an object, which is how templates take it.


def new_call(name: str, arguments: dict[str, Any]) -> Call:
    key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool

    @property
    def properties(self) -> dict[str, Any]:
        return self.parameters.get("properties", {})

    def alternatives(self, argument: str) -> list[dict[str, Any]]:
        """The schemas of which an argument must fit one."""
        pending = [self.properties.get(argument)]
        found = []
        num_links = 0
        while pending:
            schema = pending.pop(0)
            schema = schema if isinstance(schema, dict) else {}
            branches = (
                [self._referent(schema["$ref"])] if "$ref" in schema else schema.get("anyOf", schema.get("oneOf"))
            )
            if isinstance(branches, list) and num_links < _MOST_LINKS:
                num_links += 1
                beside = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
                pending += [each | beside for each in branches if isinstance(each, dict)]
            else:
                found.append(schema)
        return found

    def _referent(self, reference: Any) -> Any:
        schema: Any = self.parameters
        for step in str(reference).split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
        return schema or {}

    def types(self, argument: str) -> set[str]:
        """Empty if the schema does not say."""
        types = [types_of(each) for each in self.alternatives(argument)]
        return set().union(*types) if all(types) else set()

    def limits_text(self, argument: str) -> bool:
        return any(key in each for each in self.alternatives(argument) for key in _STRING_LIMITS)


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: dict[str, Any]) -> set[str]:
    if values := listed_values(schema):
        return set(map(type_name, values))
    named = schema.get("type", [])
    return set(map(str, named if isinstance(named, list) else [named]))


def checked_tools(given: Any) -> dict[str, Tool]:
    """By name."""
    listed = read_tools(given) or []
    if len(listed) > MAX_TOOLS:
        raise OptionError("tools", f"There are {len(listed):,} tools.", f"Give at most {MAX_TOOLS}.")
    tools: dict[str, Tool] = {}
    for number, each in enumerate(listed, 1):
        function = each.get("function") if isinstance(each, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise OptionError("tools", f"Tool {number} is not a function with a name.", _SHAPE)
        if not (0 < len(name) <= 128 and all(letter.isalnum() or letter in "_.-" for letter in name)):
            fix = "Use up to 128 letters, digits, dots, dashes and underscores."
            raise OptionError("tools", f"Tool {number} has the name {name[:80]!r}.", fix)
        if name in tools:
            raise OptionError("tools", f"Two tools have the name {name!r}.", "Rename one.")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not _describes_an_object(parameters):
            fix = 'Write them as {"type": "object", "properties": {...}, "required": [...]}.'
            raise OptionError("tools", f"The parameters of the tool {name!r} are not an object's schema.", fix)
        tools[name] = Tool(name, parameters, function.get("strict") is True)
    return tools


def _describes_an_object(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(each, str) for each in required)
    )
