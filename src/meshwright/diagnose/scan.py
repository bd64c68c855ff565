"""One pass over a log, which keeps the first line that matches each template, and the first exceptions.

A template is tried only on blocks that hold all its words, and there only on lines that hold its longest.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from meshwright.diagnose.catalogue import Cause, causes
from meshwright.diagnose.log_lines import Line, LogBlock, read_blocks
from meshwright.diagnose.templates import WORDS_ONLY, Template
from meshwright.diagnose.tracebacks import Raised, exceptions_in

_MAX_EXCEPTIONS = 32
_ROLES = ("match", "details", "needs", "cancelled_by")


class Hit(NamedTuple):
    line: Line
    values: dict[str, str]


@dataclass
class Scan:
    hits: dict[tuple[str, str], list[Hit]] = field(default_factory=lambda: defaultdict(list))  # By id and role.
    exceptions: list[Raised] = field(default_factory=list)


class _Search:
    def __init__(self, cause: Cause, role: str, text: str) -> None:
        self.cause = cause
        self.role = role
        self.template = Template(text)
        self.done = self._has_quiet_hit = False

    def hits_in(self, block: LogBlock, words: bytes) -> Iterator[Hit]:
        """Goes on after a warning, as the same message may later be raised."""
        place = block.start
        tried = set()
        while not self.done and (found := words.find(self.template.anchor, place)) >= 0:
            start, place = block.span_at(found)
            if (shape := words[start:place]) in tried:
                continue
            tried.add(shape)
            values = self.template.read(block.text(start, place))
            if values is not None and self._counts(Line(0, block.text(start, place), ""), values):
                yield Hit(block.line(start, place), values)

    def _counts(self, line: Line, values: dict[str, str]) -> bool:
        cause = self.cause
        quiet = self.role == "match" and line.is_quiet
        if self.role in ("match", "details") and line.is_source:
            return False
        if self.role == "match":
            elsewhere = cause.about and values["module"].partition(".")[0] != cause.about
            if elsewhere or any(text in line.text for text in cause.unless):
                return False
        if quiet and (self._has_quiet_hit or not cause.also_logged):
            return False
        self.done = not quiet
        self._has_quiet_hit = True
        return True


def scan(file: IO[bytes]) -> Scan:
    searches = [
        _Search(cause, role, text) for cause in causes().values() for role in _ROLES for text in getattr(cause, role)
    ]
    result = Scan()
    seen = set[str]()
    for block in read_blocks(file):
        words = block.data.translate(WORDS_ONLY)
        present = set(words.split())
        for search in searches:
            if not search.done and search.template.words <= present:
                result.hits[search.cause.id, search.role] += search.hits_in(block, words)
        result.exceptions += itertools.islice(exceptions_in(block, seen), _MAX_EXCEPTIONS - len(result.exceptions))
    return result
