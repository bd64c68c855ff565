"""Parses JSON a value at a time, within limits of size, and says where it is broken."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from meshwright.errors import InputError
from meshwright.io.file_types import MAX_RECORD_CHARS, check_text
from meshwright.io.files import without_repeats

MAX_VALUES = 3_000_000  # Each takes about a hundred bytes once it is parsed.
_BLOCK_CHARS = 2**16
_LOOK_AHEAD = 32  # A number or an escape that ends nearer than this to the buffer's end may have been cut.
_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{\[]|[^\s"{}\[\],:]++', re.DOTALL)
_SPACE = re.compile(r"\s*")


class WrittenNumber(float):
    """As text it is what the file says, so that a price of 1.50 does not become 1.5."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = str(text)
        return number

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(strict=False, parse_float=WrittenNumber, object_pairs_hook=without_repeats)


def _count_values(text: str, most: int) -> int:
    """Stops counting once there are more than `most`."""
    return sum(1 for _ in itertools.islice(_VALUE.finditer(text), most + 1))


def _check_values(text: str, place: str) -> None:
    if len(text) > MAX_VALUES and _count_values(text, MAX_VALUES) > MAX_VALUES:
        raise _too_large(place)


def _too_large(place: str) -> InputError:
    return InputError(
        f"{place}: one JSON value is over the limit of {MAX_VALUES:,} parts or {MAX_RECORD_CHARS:,} characters.",
        "Save the file as a list of records, as .jsonl or as .parquet, which are read a record at a time.",
    )


def _invalid(error: Exception, path: Path, line: int, column: int = 0) -> InputError:
    """`line` and `column` are where the text that was parsed begins."""
    if isinstance(error, json.JSONDecodeError):
        column = error.colno + (column if error.lineno == 1 else 0)
        return InputError(
            f"{path}, line {line + error.lineno - 1}, column {column}: not valid JSON ({error.msg}).",
            "Correct or delete that line. A .jsonl file has one whole record on each line.",
        )
    problem = "nested too deeply." if isinstance(error, RecursionError) else str(error)
    return InputError(f"{path}, line {line}: {problem}", "Simplify that record.")


def parse_cell(text: str, what: str, fix: str) -> Any:
    """JSON that is stored as text in a record."""
    _check_values(text, f"the {what}")
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {what} are text, and not JSON.", fix) from error


def parse_line(line: str, path: Path, number: int) -> Any:
    _check_values(line, f"{path}, line {number}")
    try:
        return _DECODER.decode(line.rstrip())
    except (ValueError, RecursionError) as error:
        raise _invalid(error, path, number) from error


class JsonStream:
    """Walks a JSON text, and holds no more of it than the value that it is parsing."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        self._position = 0
        self._ended = False
        # Of the buffer's start:
        self._line = 1
        self._column = 0
        self._last_text = ""
        self._held_chars = 0
        self._held_values = 0

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line + self._buffer.count(chr(10), 0, self._position)}"

    def _read_more(self) -> None:
        done = self._buffer[: self._position]
        pending = self._buffer[self._position :]
        if len(pending) > MAX_RECORD_CHARS:
            raise _too_large(self.place)
        self._line += done.count("\n")
        self._column = len(done.rpartition("\n")[2]) + (0 if "\n" in done else self._column)
        block = self._file.read(min(max(_BLOCK_CHARS, len(pending)), MAX_RECORD_CHARS + 1 - len(pending)))
        self._buffer = pending + check_text(block, self._path, self._line + pending.count("\n"))
        self._position = 0
        self._ended = not block
        _check_values(self._buffer, self.place)

    def peek(self) -> str:
        """The next character that is not white space. Empty at the end."""
        while True:
            self._position = _SPACE.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._buffer) or self._ended:
                return self._buffer[self._position : self._position + 1]
            self._read_more()

    def _take(self, choices: str) -> str:
        found = self.peek()
        if not found or found not in choices:
            expected = " or ".join(map(repr, choices))
            error = json.JSONDecodeError(f"Expecting {expected}", self._buffer, self._position)
            raise _invalid(error, self._path, self._line, self._column)
        self._position += 1
        return found

    def value(self, held: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                if self._ended or end + _LOOK_AHEAD < len(self._buffer):
                    break
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LOOK_AHEAD >= len(self._buffer) or error.msg.startswith("Unterminated")
                if self._ended or not is_cut:
                    raise _invalid(error, self._path, self._line, self._column) from error
            except (ValueError, RecursionError) as error:
                line = self._line + self._buffer.count("\n", 0, self._position)
                raise _invalid(error, self._path, line) from error
            self._read_more()
        self._last_text = self._buffer[self._position : end]
        self._position = end
        return self.hold(value) if held else value

    def hold(self, value: Any) -> Any:
        """Counts the last value against the limits, as the caller keeps it."""
        self._held_chars += len(self._last_text)
        self._held_values += _count_values(self._last_text, MAX_VALUES)
        if self._held_chars > MAX_RECORD_CHARS or self._held_values > MAX_VALUES:
            raise _too_large(self.place)
        return value

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._entries("[", "]"))

    def keys(self) -> Iterator[str]:
        """After each, the caller reads its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                self._take('"')
            key = self.value()
            self._take(":")
            yield key
