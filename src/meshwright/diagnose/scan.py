"""One pass over a log, which keeps its first failures, and the first line that matches each template.

A template is tried only on blocks that hold all its words, and there only on lines that hold its longest. Then it is
tried on each failure's whole message, which may have been broken over several lines.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from meshwright.diagnose.catalogue import Cause, causes
from meshwright.diagnose.failures import ANCHORS, Failure, Gravity, parse, parse_bare
from meshwright.diagnose.log_lines import Line, LogBlock, read_blocks
from meshwright.diagnose.templates import WORDS_ONLY, Template

_MAX_FAILURES = 32  # Of each gravity.
_MAX_SHAPES = 2**14
_HEAD_BYTES = 2**16
_BARE_MESSAGE_BYTES = 2**11
_ANY_FRAME = 'File "a", line 1\n'  # Under a frame, a line is as grave as it can be.
_ROLES = ("match", "details", "needs", "cancelled_by")


class Hit(NamedTuple):
    line: Line
    values: dict[str, str]
    template: Template


@dataclass
class Scan:
    hits: dict[tuple[str, str], list[Hit]] = field(default_factory=lambda: defaultdict(list))  # By id and role.
    failures: list[Failure] = field(default_factory=list)
    head: str = ""  # Where programs print their versions.


def _lines_with(anchor: bytes, block: LogBlock, words: bytes, tried: set[int]) -> Iterator[tuple[int, int]]:
    """The spans of those whose words are not yet in `tried`, by their hash."""
    place = max(block.start - 1, 0)
    while (found := words.find(anchor, place)) >= 0:
        start, stop = block.span_at(found + 1)
        place = max(stop, found + 1)
        if stop > block.start and (shape := hash(words[start:stop])) not in tried:
            tried.add(shape)
            yield start, stop


class _Search:
    def __init__(self, cause: Cause, role: str, text: str) -> None:
        self.cause = cause
        self.role = role
        self.template = Template(text)
        self.done = self._has_quiet_hit = False

    def hits_in(self, block: LogBlock, words: bytes) -> Iterator[Hit]:
        """Goes on after a warning, as the same message may later be raised."""
        for start, stop in _lines_with(self.template.anchor, block, words, set()):
            values = self.template.read(block.text(start, stop))
            if values is not None and self._counts(Line(0, block.text(start, stop)), values):
                yield Hit(block.line(start, stop), values, self.template)
            if self.done:
                return

    def hit_in(self, failure: Failure) -> Iterator[Hit]:
        values = self.template.read(failure.whole_text)
        if values is not None and self._counts(Line(0, failure.whole_text), values):
            yield Hit(failure.line, values, self.template)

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


class _FailureSearch:
    """Lines that differ only in their numbers count as one."""

    def __init__(self) -> None:
        self.found: dict[bytes, Failure] = {}
        self._counts = Counter[Gravity]()
        self._tried = set[int]()
        self._harmless = [
            Template(text) for each in causes().values() if each.level == "harmless" for text in each.match
        ]

    def read(self, block: LogBlock, words: bytes) -> None:
        if self._counts[Gravity.RAISED] == _MAX_FAILURES:
            return
        if len(self._tried) > _MAX_SHAPES:
            self._tried.clear()
        # A long log repeats a few lines, so most blocks have nothing new under most anchors.
        fresh = b"\n".join([b"", *(each for each in set(words.split(b"\n")) if hash(each) not in self._tried)])
        anchors = [each for each in ANCHORS if each in fresh]
        spans = (span for anchor in anchors for span in _lines_with(anchor, block, words, self._tried))
        for start, stop in sorted(spans):
            glance = parse(Line(0, block.text(start, stop), _ANY_FRAME))  # Cheaper, without the lines around it.
            if glance and self._has_room(glance):
                self._keep(parse(block.line(start, stop)))

    def read_bare(self, block: LogBlock) -> None:
        lines = block.data.split(b"\n")
        for start, text in zip(itertools.accumulate((len(each) + 1 for each in lines), initial=0), lines, strict=False):
            self._keep(parse_bare(block.line(start, start + len(text))))

    def _has_room(self, failure: Failure) -> bool:
        return self._counts[failure.gravity] < _MAX_FAILURES

    def _keep(self, failure: Failure | None) -> None:
        if failure is None or not self._has_room(failure):
            return
        words = b" ".join(failure.text.encode().translate(WORDS_ONLY).split())
        earlier = self.found.get(words)
        is_harmless = failure.gravity > Gravity.RAISED and any(
            each.read(failure.text) is not None for each in self._harmless
        )
        if not is_harmless and (earlier is None or failure.gravity < earlier.gravity):
            self.found[words] = failure
            self._counts[failure.gravity] += 1


def scan(file: IO[bytes]) -> Scan:
    searches = [
        _Search(cause, role, text) for cause in causes().values() for role in _ROLES for text in getattr(cause, role)
    ]
    failures = _FailureSearch()
    result = Scan()
    for block in read_blocks(file):
        words = block.data.translate(WORDS_ONLY)
        present = set(words.split())
        for search in searches:
            if not search.done and search.template.words <= present:
                result.hits[search.cause.id, search.role] += search.hits_in(block, words)
        failures.read(block, words)
        result.head = result.head or block.text(0, _HEAD_BYTES)
        if not block.start and not block.ahead and len(block.data) < _BARE_MESSAGE_BYTES:
            failures.read_bare(block)
    result.failures = sorted(failures.found.values(), key=lambda each: each.line.number)
    for failure in (each for each in result.failures if each.gravity is Gravity.RAISED):
        present = set(failure.whole_text.encode().translate(WORDS_ONLY).split())
        for search in (each for each in searches if each.template.words <= present):
            hits = result.hits[search.cause.id, search.role]
            lines = range(failure.line.number, failure.line.number + 1 + len(failure.continuation))
            if not any(hit.line.number in lines and hit.template is search.template for hit in hits):
                hits += search.hit_in(failure)
    return result
