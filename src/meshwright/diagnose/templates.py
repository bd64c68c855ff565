"""The patterns in a cause's file: a message as it is printed, with gaps.

`{name}` reads a word, a number or a path, `{name*}` any text, and `*` skips any text. `^` and `$` are the line's
ends. Letter case and the amount of white space do not matter, and words match whole.
"""

import functools
import re
import string

_GAP = re.compile(r"(\{\w+\*?\}|\*)")
_LETTERS = string.ascii_letters.encode()
# Keeps a text's length, so that a place in the result is the same place in the text.
WORDS_ONLY = bytes(ord(chr(byte).lower()) if byte in _LETTERS or byte == 10 else 32 for byte in range(256))


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = _GAP.split(text)
        # A word beside a gap may be the start of a longer one.
        marked = "".join("\0" if index % 2 else part for index, part in enumerate(self._parts))
        self.words = {word.lower().encode() for word in re.findall(r"(?<![A-Za-z\0])[A-Za-z]+(?![A-Za-z\0])", marked)}
        self.anchor = max(re.findall(r"[A-Za-z]+", marked), key=len).lower().encode()

    @property
    def num_fixed_characters(self) -> int:
        """Of two templates that match one line, that with more says more."""
        return sum(map(len, self._parts[::2]))

    @functools.cached_property
    def _regex(self) -> re.Pattern[str]:
        pieces = [_gap(part) if index % 2 else _literal(part) for index, part in enumerate(self._parts)]
        opening = "(?<![A-Za-z])" if self.text[0].isalpha() else r"(?<![\w./:+@=-])" if self.text[0] == "{" else ""
        closing = "(?![A-Za-z])" if self.text[-1].isalpha() else ""
        if self.text.isidentifier():  # In quotes, a class's name is only spoken of.
            closing += "(?!')"
        return re.compile(opening + "".join(pieces) + closing, re.IGNORECASE)

    def read(self, line: str) -> dict[str, str] | None:
        """What stands in the named gaps, if the line matches."""
        match = self._regex.search(line)
        return match and {name: text.rstrip(".: ") for name, text in match.groupdict().items()}


def _literal(text: str) -> str:
    escaped = r"\s+".join(map(re.escape, text.split(" ")))
    return escaped.replace(r"\^", r"^\s*").replace(r"\$", r"\s*$")


def _gap(text: str) -> str:
    if text == "*":
        return ".{0,300}?"
    name = text.strip("{*}")
    return f"(?P<{name}>.{{1,200}}?)" if "*" in text else rf"(?P<{name}>[\w./:+@=-]{{1,200}})"
