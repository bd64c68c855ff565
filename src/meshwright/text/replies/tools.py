"""The tools that a reply may call, and what their schemas say of each argument."""

import itertools
import secrets
import string
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from meshwright.errors import OptionError
from meshwright.text.messages import read_tools

MAX_TOOLS = 128
_ID_LENGTH = 9  # Mistral's templates take no other.
_MOST_BRANCHES = 16
# The keywords of JSON Schema, beside type, enum and const, that can rule a text out or that apply to other values.
_LIMITS = (
    *("pattern", "format", "minLength", "maxLength", "allOf", "anyOf", "oneOf", "not", "if", "$ref"),
    *("properties", "required", "items", "prefixItems", "minimum", "maximum"),
)
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_SHAPE = 'Write each as {"type": "function", "function": {"name": "...", "parameters": {...}}}.'

Call = dict[str, Any]  # In OpenAI's shape, but with its arguments as an object, which is how templates take it.


def new_call(name: str, arguments: dict[str, Any]) -> Call:
    key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def referent(root: Any, reference: Any) -> Any:
    """What a $ref within `root` points to, or None."""
    if not (isinstance(reference, str) and reference.split("/")[0] == "#"):
        return None
    for step in unquote(reference).split("/")[1:]:
        steps = dict(zip(map(str, itertools.count()), root, strict=False)) if isinstance(root, list) else root
        root = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    return root


class Argument(NamedTuple):
    """What a schema says of one, for a format in which a text has no quotes."""

    schema: Any
    types: set[str]  # Empty if it does not say.
    listed: list[Any] | None  # All the values that it may have, if they are listed.
    # Whether any text will do, or any that is listed, with at most null beside. Other schemas are held to JSON.
    is_plain: bool


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool

    @property
    def properties(self) -> dict[str, Any]:
        return self.parameters.get("properties", {})

    def argument(self, name: str) -> Argument:
        schema = self.properties.get(name, self.parameters.get("additionalProperties"))
        branches = self._branches(schema)
        types = list(map(types_of, branches))
        all_types = set().union(*types) if all(types) else set()
        lists = [[None] if types_of(each) == {"null"} else listed_values(each) for each in branches]
        listed = None if None in lists else [value for each in lists for value in each or ()]
        is_limited = any(not each.keys().isdisjoint(_LIMITS) for each in branches)
        is_text = not all_types or ("string" in all_types and all_types <= {"string", "null"})
        return Argument(schema, all_types, listed, is_text and not is_limited)

    def _branches(self, schema: Any) -> list[dict[str, Any]]:
        """The schemas of which a value must fit one. Any that are too many to follow keep their $ref or anyOf."""
        pending = [schema]
        found = []
        num_followed = 0
        while pending:
            schema = pending.pop()
            schema = schema if isinstance(schema, dict) else {}
            key = "$ref" if "$ref" in schema else "anyOf"
            inner = [referent(self.parameters, schema[key])] if key == "$ref" else schema.get(key)
            num_followed += len(inner) if isinstance(inner, list) else 0
            if (
                isinstance(inner, list)
                and num_followed <= _MOST_BRANCHES
                and all(isinstance(each, dict) for each in inner)
            ):
                beside = {name: value for name, value in schema.items() if name != key}
                pending += [each | beside for each in inner]
            else:
                found.append(schema)
        return found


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
        misnamed = next((key for key, value in function.items() if isinstance(value, dict)), None)
        if misnamed and "parameters" not in function:
            problem = f"The tool {name!r} has {str(misnamed)[:80]!r}, and no parameters."
            raise OptionError("tools", problem, 'Put its schema under "parameters".')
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
