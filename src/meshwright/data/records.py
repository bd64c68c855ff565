"""Streams records from JSONL, JSON, CSV and Parquet files, each with its place for messages."""

import csv
import io
import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from meshwright.data.sources import check_text, open_text
from meshwright.errors import InputError
from meshwright.terminal import counted, warn

MAX_RECORD_CHARS = 2**26
MAX_JSON_CHARS = 2**28
_HEADER_SEARCH_LINES = 50

Records = Iterator[tuple[str, Any]]


def read_records(path: Path, file_format: str, columns: Collection[str]) -> Records:
    """`columns` are the lower-case names worth reading. They also tell a table's header from its title."""
    if file_format == "parquet":
        yield from _parquet(path, columns)
        return
    by_line = file_format in ("json", "jsonl") and _has_a_record_a_line(path, file_format == "jsonl")
    with open_text(path) as file:
        if by_line:
            for number, line in enumerate(read_lines(file, path), 1):
                if line.strip():
                    yield f"line {number}", _parse(line.rstrip(), path, number)
        elif file_format in ("json", "jsonl"):
            yield from _json(file, path, columns)
        else:
            yield from _table(read_lines(file, path), path, "\t,;|" if file_format == "tsv" else ",;\t|", columns)


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_RECORD_CHARS:,} characters.",
                "Put one record on each line, and a text this long in a .txt file.",
            )
        yield check_text(line, path, number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}).",
            "Correct or delete that line. A .jsonl file has one whole record on each line.",
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path}, line {first_line}: nested too deeply, or a number too long.", "Simplify it."
        ) from error


def _has_a_record_a_line(path: Path, named_so: bool) -> bool:
    """Many data sets name their JSON Lines files .json, and some name a JSON list .jsonl."""
    with open_text(path) as file:
        lines = (line.strip() for line in iter(lambda: file.readline(MAX_RECORD_CHARS), ""))
        first, second = itertools.islice(itertools.chain(filter(None, lines), ["", ""]), 2)
    if first[:1] + first[-1:] in ("{}", "[]") and second.startswith(("{", "[")):
        return True
    return named_so and not first.startswith("[")


def _json(file: IO[str], path: Path, columns: Collection[str]) -> Records:
    text = file.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise InputError(
            f"{path} is longer than the limit of {MAX_JSON_CHARS:,} characters for one JSON value.",
            "Save it as .jsonl or .parquet, which are read as a stream.",
        )
    value = _parse(check_text(text, path, 1), path, 1) if text.strip() else []
    if isinstance(value, dict):
        wanted = [each for key, each in value.items() if key.strip().lower() in columns]
        lists = [each for each in value.values() if isinstance(each, list)]
        if not wanted and len(lists) == 1:
            value = lists[0]  # {"data": [...]}
    is_one_chat = isinstance(value, list) and all(
        isinstance(each, dict) and "role" in each and "content" in each for each in value
    )
    for number, record in enumerate(value if isinstance(value, list) and not is_one_chat else [value], 1):
        yield f"record {number}", record


def _table(lines: Iterator[str], path: Path, separators: str, columns: Collection[str]) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    start = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(start).strip():
        return
    skipped, separator = _find_header(start, separators, columns)
    if title := [line for line in start[:skipped] if line.strip(separators + " \n") and not line.startswith("sep=")]:
        warn(f"{path}: skipped {counted(len(title), 'line')} above the header, which is line {skipped + 1}.")
    # A space after each separator is layout if the header has it too; otherwise it belongs to the text.
    spaced = f"{separator} " in start[skipped]
    reader = csv.reader(
        itertools.chain(start[skipped:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    fix = 'Put quotes around a cell that holds a separator, a quote or a line break, and write " inside it as "".'
    line = skipped + 1
    try:
        header = next(reader)
        if repeated := [name for name in header if name.strip().lower() in columns and header.count(name) > 1]:
            raise InputError(f"{path}, line {line}: two columns are named {repeated[0]!r}.", "Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}.", fix)
            if cells != header and any(cell.strip() for cell in cells):
                yield (
                    f"line {line}",
                    dict(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False)),
                )
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is not closed where it should be ({error}).", fix) from error


def _find_header(lines: list[str], separators: str, columns: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""

    def merit(choice: tuple[int, str]) -> tuple[int, int, int, bool]:
        skipped, separator = choice
        header = next(csv.reader(lines[skipped : skipped + 1], delimiter=separator, skipinitialspace=True), [])
        num_known = len({cell.strip().lower() for cell in header} & set(columns))
        if num_known == 1 and len(header) > 1:
            # Below a row as full as itself, this is more likely data that happens to hold the word.
            above = csv.reader(lines[:skipped], delimiter=separator)
            num_known = int(all(sum(map(bool, row)) < len(header) for row in above))
        rows = csv.reader(io.StringIO("".join(lines[skipped:])), delimiter=separator) if num_known else ()
        return (
            num_known,
            -skipped if num_known else len(header),
            len(header),
            all(len(row) <= len(header) for row in rows),
        )

    return max(itertools.product(range(len(lines)), separators), key=merit)


def _parquet(path: Path, columns: Collection[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            others = dict.fromkeys(names)  # Unread, but named if no column fits.
            wanted = [name for name in names if name.strip().lower() in columns] or names[:1]
            rows = (row for batch in file.iter_batches(256, columns=wanted) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", others | row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).", "Fetch or write it again.") from error
