"""Writes the grammar of a whole reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from meshwright.engine.grammars import schemas
from meshwright.engine.grammars.schemas import Structure
from meshwright.errors import OptionError
from meshwright.text.replies.formats import PYTHON_TAG, CallFormat, Members, ReasoningFormat, as_json
from meshwright.text.replies.parser import Phase
from meshwright.text.replies.scanner import KEY
from meshwright.text.replies.tools import Tool

_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"
_ANY_NAME = r"/[A-Za-z0-9_.\-]+/"
_ABOUT_ALL_ARGUMENTS = (
    *("anyOf", "oneOf", "allOf", "$ref", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
)
_MOST_CHARS = 16 * schemas.MAX_CHARS  # Arguments that are written one by one each have a copy of what they refer to.


class Calling(NamedTuple):
    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool


def is_spaced(structure: Structure | None) -> bool:
    """Whether white space may come first, as some models write it before their reasoning. It is then dropped."""
    return structure is None or structure.kind == "json_schema"


class GrammarWriter:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the tokens that a grammar must name by their ids, as no text matches them."""
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")
        self._rules: list[str] = []
        self._num_chars = 0

    def reply(
        self, structure: Structure | None, calling: Calling | None, reasoning: ReasoningFormat | None, phase: Phase
    ) -> str:
        opening = reasoning.answer if reasoning and phase != "continuing" else ""
        answers = []
        if structure and not (calling and calling.required):
            answers.append(f"{self._literal(opening)} {self._structure(structure)}")
        if calling:
            calls = self._calls(calling)
            answers.append(f"{self._literal(calling.format.opening)} {calls}")
            if not (calling.required or structure):
                answers += self._free_answers(calling.format, opening, calls)
        start = f"{self._reasoning(reasoning, phase, is_spaced(structure))} ({' | '.join(answers)})"
        # Left to force text, llguidance would allow one way to cut it into tokens, and not always the model's own.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        self._num_chars += len(body)
        if self._num_chars > _MOST_CHARS:
            raise OptionError("tools", "The tools' parameters make too large a grammar.", "Give fewer or simpler ones.")
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._marker.split(text))
        return " ".join(f"<[{self._markers[each]}]>" if each in self._markers else as_json(each) for each in pieces)

    def _text_up_to(self, ending: str) -> str:
        """With the ending."""
        first, *rest = filter(None, self._marker.split(ending))
        if first in self._markers:
            return f"{_TEXT} {self._literal(ending)}"
        return f"{self._rule(f'{_TEXT} {as_json(first)}', '[lazy]')} {self._literal(''.join(rest))}"

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _structure(self, structure: Structure) -> str:
        if structure.kind == "json_schema":
            return self._json(schemas.whole(structure.value))
        if structure.kind == "regex":
            return f"/{regex_to_lark(structure.value, 'dw')}/"
        self._rules.append(f"CHOICE: {' | '.join(map(as_json, structure.value))}")
        return "CHOICE"

    def _reasoning(self, reasoning: ReasoningFormat | None, phase: Phase, spaced: bool) -> str:
        if not reasoning or phase not in ("start", "reasoning"):
            return ""
        rest = self._text_up_to(reasoning.closing)
        space = "" if reasoning.answer else _SPACE
        if phase == "reasoning":
            return f"{rest} {space}"
        whole = f"{self._literal(reasoning.opening)} {rest} {space}"
        return f"{space} ({whole})?" if spaced else f"({space} {whole})?"

    def _free_answers(self, format: CallFormat, opening: str, calls: str) -> list[str]:
        """Any text, which calls may follow."""
        if not format.opening:
            return [r"/\s*[^{\s](?s:.*)/"]
        if opening:
            return [f"{self._literal(opening)} {_TEXT}"]
        return [_TEXT, f"{self._text_up_to(format.opening)} {calls}"]

    def _calls(self, calling: Calling) -> str:
        """All that follows their opening."""
        format = calling.format
        call = self._rule(" | ".join(self._call(format, tool) for tool in calling.tools))
        more = f"({self._literal(format.between)} {call})*" if calling.parallel and format.between is not None else ""
        tag = f"{self._literal(PYTHON_TAG)}?" if not format.opening and PYTHON_TAG in self._markers else ""
        ending = f"{self._literal(format.last)} {self._literal(format.closing)}"
        return self._rule(f"{tag} {self._literal(format.first)} {call} {more} {ending}")

    def _call(self, format: CallFormat, tool: Tool) -> str:
        before, after = format.frame(tool.name)
        parameters = schemas.closed(tool.parameters)
        arguments = self._members(format.members, tool) if format.members else self._json(schemas.whole(parameters))
        return f"{self._literal(before)} {arguments} {self._literal(after)}"

    def _members(self, members: Members, tool: Tool) -> str:
        """Each argument in its turn, if it is given. What may follow depends on whether any came before."""
        if keyword := next((each for each in _ABOUT_ALL_ARGUMENTS if each in tool.parameters), None):
            problem = f"This model writes arguments one by one, so {tool.name!r} cannot be held to its {keyword}."
            raise OptionError("tools", problem, "Describe its parameters with properties and required alone.")
        required = tool.parameters.get("required", [])
        names = list(dict.fromkeys([*tool.properties, *required]))
        readable = r"[^<>\n]+" if members.quote == "" else KEY
        for name in (each for each in names if not re.fullmatch(readable, each)):
            problem = f"This model's way of writing calls has no place for an argument named {name[:80]!r}."
            raise OptionError("tools", problem, "Name it with letters, digits and underscores.")
        between = self._literal(members.between)
        as_first = as_later = ""
        if "properties" not in tool.parameters and tool.parameters.get("additionalProperties") is not False:
            before, after = map(self._literal, members.key.split("KEY"))
            any_member = self._rule(f"{before} {_ANY_NAME} {after} {self._value(members, tool, '')}")
            as_later = f"({between} {any_member})*"
            as_first = f"({any_member} {as_later})?"
        for name in reversed(sorted(names) if members.sorted else names):
            member = self._rule(f"{self._literal(members.key.replace('KEY', name))} {self._value(members, tool, name)}")
            is_optional = name not in required
            skipped = f"| {as_first or as_json('')}" if is_optional else ""
            as_first = self._rule(f"{member} {as_later} {skipped}")
            as_later = self._rule(f"({between} {member}){'?' * is_optional} {as_later}")
        return as_first

    def _value(self, members: Members, tool: Tool, name: str) -> str:
        """With what follows it."""
        after = self._literal(members.after)
        argument = tool.argument(name)
        if members.quote is None or not argument.is_plain:
            return f"{self._json(schemas.part(argument.schema, tool.parameters))} {after}"
        quote = self._literal(members.quote)
        if argument.listed:
            forms = ['"null"' if each is None else f"{quote} {as_json(each)} {quote}" for each in argument.listed]
            return f"({' | '.join(forms)}) {after}"
        ending = (members.quote + members.after).lstrip()
        mark = ending.rstrip()
        text = f"{quote} {self._text_up_to(mark)} {self._literal(ending.removeprefix(mark))}"
        if not members.quote or argument.types == {"string"}:  # Without quotes, any other value is such a text too.
            return text
        return f"({text} | {self._json(schemas.part({'type': 'null'} if argument.types else {}, {}))} {after})"
