"""Reads values as models write them in tool calls: in JSON, as Python's literals, or with Gemma's quotes."""

import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'
KEY = r"[^\s:=,(){}\[\]\"'<>]+"

_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


class Scanner:
    """Every method skips white space first, and raises a ValueError where the text is not as it expects."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        space = _SPACE.match(self._text, self._at)
        assert space
        if match := re.compile(pattern, re.DOTALL).match(self._text, space.end()):
            self._at = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        if not (match := self.take(pattern)):
            raise ValueError(f"expected {pattern} at {self._at}")
        return match

    @property
    def ended(self) -> bool:
        return self.take(r"\Z") is not None

    def value(self) -> Any:
        if self.take(r"\{"):
            return self.members(":", r"\}")
        if self.take(r"\["):
            items = []
            while not self.take(r"\]"):
                items.append(self.value())
                self.expect(r",|(?=\])")
            return items
        if word := self.take(r"(?ai:true|false|null|none)\b"):
            return _WORDS[word[0].lower()]
        if quoted := self.take(f"{re.escape(GEMMA_QUOTE)}(.*?){re.escape(GEMMA_QUOTE)}"):
            return quoted[1]
        # Some templates do not escape an apostrophe, so a string ends only at one that a delimiter follows.
        if quoted := self.take(r"'((?:\\.|[^\\])*?)'(?=\s*(?:[,:)\]}]|\Z))"):
            return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), quoted[1])
        value, self._at = _JSON.raw_decode(self._text, self.expect(r'(?=["\d-])').end())
        return value

    def members(self, assignment: str, closing: str) -> dict[str, Any]:
        """Of an object or a call, after its opening bracket."""
        members = {}
        while not self.take(closing):
            key = bare[0] if (bare := self.take(KEY)) else str(self.value())
            self.expect(assignment)
            members[key] = self.value()
            self.expect(f",|(?={closing})")
        return members
