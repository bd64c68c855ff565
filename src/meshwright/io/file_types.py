"""Which kind of data file a name stands for, and how text files are opened."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from meshwright.errors import InputError

MAX_RECORD_CHARS = 2**26
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
KNOWN = "Meshwright reads .txt, .md, .jsonl, .json, .csv, .tsv, .xlsx, .parquet and .tfrecords files"


def format_of(path: Path) -> str | None:
    if re.search(r"\.tfrecords?(?!\w)(?!.*\.index$)", path.name, re.IGNORECASE):  # Such as a.tfrecord-00001-of-00008.
        return "tfrecords"
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(plain.suffix.lower())


def has_named_fields(path: Path) -> bool:
    """Whether it is a table or JSON, and not plain text or tokens."""
    return format_of(path) not in (None, "text", "tfrecords")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, so that `check_text` can name their line."""
    try:
        with xopen(path, "rt", encoding="utf-8-sig", errors="surrogateescape", threads=0) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"Cannot read {path}: {error}.", "Check that the file is whole, and yours to read.") from error


def check_text(text: str, path: Path, first_line: int) -> str:
    try:
        text.encode()
        position = text.find("\0")
    except UnicodeEncodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise InputError(f"{path}, line {line}: not UTF-8 text, or a NUL byte.", f"Save it as UTF-8. {KNOWN}.")
    return text


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_RECORD_CHARS:,} characters.",
                "Put one record on each line, and a text this long in a .txt file.",
            )
        yield check_text(line, path, number)
