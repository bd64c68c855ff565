"""Reads a log of any size and state in blocks, and tells what kind a line is."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

_BLOCK_BYTES = 2**20
_LINE_BYTES = 2**11
_CONTEXT_BYTES = 2**14
_AHEAD_BYTES = 2**11
_COLOUR = re.compile(rb"(?:\x1b|\\u001b|\\x1b)\[[0-9;?]{0,40}[A-Za-z]")
# A notebook or a JSON log holds its line breaks and quotes as escapes.
_ESCAPES = ((b"\r\n", b"\n"), (b"\r", b"\n"), (b"\0", b""), (b'\\"', b'"'), ("\xa0".encode(), b" "))
_GLOG = r"\b{0}\d{{4}} (?:\d\d:|\S+:\d+\])|: {0} +[\w/ ]+\.\w+:\d+\]|^{0} \S+:\d+\]|\[{0}\]"
_INFORMATION = re.compile(
    _GLOG.format("I") + r"|(?<!=)\b(?:INFO|DEBUG)\b(?!=)|(?:Deprecation|Future)Warning: "
    r"|Unable to initialize backend '(?:rocm|tpu|tpu_driver|plugin)'(?!.*JAX_PLATFORMS)"  # JAX tries all at first.
)
WARNING_LINE = re.compile(_GLOG.format("W") + r"|(?<!=)\bWARN(?:ING)?\b|[a-z]Warning: ")
ERROR_LINE = re.compile(_GLOG.format("E") + r"|\bERROR\b|\b[Ee]rror: +[^\d\s]")
FATAL_LINE = re.compile(_GLOG.format("F") + r"|\b(?:FATAL|CRITICAL)\b")
_RAISED = re.compile(r"[A-Za-z](?:Error|Exception): |Error recorded from ")
# Code that a traceback quotes: it may hold any message, raised or not.
_SOURCE = re.compile(
    r"^\s{2,}\[?\d+[\s\]]|^-+> ?\[?\d+[\s\]]|^\W*[│|] +(?:❱ +)?\d+ |\braise [\w.]+\(|^\s+except\b"
    r"|^\s+(?:assert |[\w.]+\().{0,200}\bf[\"']"
)
_TIME = re.compile(r"(?:\d{4}-(\d\d)-(\d\d)[ T]|\b[IWEF](\d\d)(\d\d) )(\d\d:\d\d:\d\d)(?:[.,](\d+))?")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    before: str = ""  # The text above it, which may hold its traceback.
    after: str = ""  # The text below it, where its message may go on.

    @property
    def is_quiet(self) -> bool:
        """Logged as information or as a warning. A launcher may log a child's exception as either."""
        return self.is_information or (bool(WARNING_LINE.search(self.text)) and not _RAISED.search(self.text))

    @property
    def is_source(self) -> bool:
        return bool(_SOURCE.search(self.text)) and not _TIME.search(self.text)

    @property
    def is_information(self) -> bool:
        return bool(_INFORMATION.search(self.text)) and not _RAISED.search(self.text)

    @property
    def time(self) -> str | None:
        """Sorts within a year. A line without one takes that of the nearest line above."""
        stamps = _TIME.findall(self.text)[:1] or _TIME.findall(self.before[-_LINE_BYTES:])[-1:]
        return "".join(stamps[0]) if stamps and not stamps[0][4].startswith("00:00:") else None

    def __str__(self) -> str:
        return self.text.strip()


class LogBlock:
    """Whole lines, from `start` on. What comes before is the end of the last block."""

    def __init__(self, data: bytes, start: int, first_number: int) -> None:
        self.data = data
        self.start = start
        self.ahead = b""  # The start of the next block.
        self._first_number = first_number

    def span_at(self, place: int) -> tuple[int, int]:
        """The line around a place, or of an enormous line the part."""
        low = max(0, place - _LINE_BYTES)
        stop = self.data.find(b"\n", place, place + _LINE_BYTES)
        return self.data.rfind(b"\n", low, place) + 1 or low, min(
            len(self.data), place + _LINE_BYTES
        ) if stop < 0 else stop

    def text(self, start: int, stop: int) -> str:
        return self.data[start:stop].decode(errors="replace")

    def line(self, start: int, stop: int) -> Line:
        number = self._first_number + self.data.count(b"\n", self.start, start)
        after = (self.data[stop : stop + _AHEAD_BYTES] + self.ahead)[:_AHEAD_BYTES].decode(errors="replace")
        return Line(number, self.text(start, stop), self.text(max(0, start - _CONTEXT_BYTES), start), after)


def read_blocks(file: IO[bytes]) -> Iterator[LogBlock]:
    for block, following in itertools.pairwise(itertools.chain(_blocks(file), [LogBlock(b"", 0, 0)])):
        block.ahead = following.data[following.start : following.start + _AHEAD_BYTES]
        yield block


def _blocks(file: IO[bytes]) -> Iterator[LogBlock]:
    context = b""
    held = b""
    number = 1
    while (fresh := file.read(_BLOCK_BYTES)) or held:
        data = held + fresh
        cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if fresh else len(data)
        if len(data) - cut > _CONTEXT_BYTES:  # An enormous line goes in pieces that overlap.
            data, held = data, data[-2 * _LINE_BYTES :]
        else:
            data, held = data[:cut], data[cut:]
        for escape, plain in _ESCAPES:
            data = data.replace(escape, plain)
        if b"\x1b" in data or b"1b[" in data:
            data = _COLOUR.sub(b"", data)
        yield LogBlock(context + data, len(context), number)
        context = (context + data)[-_CONTEXT_BYTES:]
        number = number + data.count(b"\n")
