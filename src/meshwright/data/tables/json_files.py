"""Reads records from JSON and JSON Lines files, in whichever arrangement they were saved."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from meshwright.data.splits import marked_split, with_split
from meshwright.data.tables.fields import Records, plain_name
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import MAX_RECORD_CHARS, open_text, read_lines
from meshwright.io.json_stream import JsonStream, parse_line

_ALSO_OF_FILES = ("context", "system", "split")  # Such a key may describe a whole file.


def read_json_records(path: Path, named_lines: bool, columns: Collection[str], account: Account) -> Records:
    by_line = has_a_record_a_line(path, named_lines)
    with open_text(path) as file:
        if by_line:
            for number, line in enumerate(read_lines(file, path), 1):
                if line.strip():
                    yield f"line {number}", parse_line(line, path, number)
            return
        stream = JsonStream(file, path)
        numbers = itertools.count(1)
        while start := stream.peek():
            if start == "[":
                records = _listed(stream.items(), columns)
            else:
                records = _in_object(stream, columns, account) if start == "{" else iter([stream.value()])
            yield from ((f"record {next(numbers)}", record) for record in records)


def has_a_record_a_line(path: Path, named_so: bool) -> bool:
    """Many data sets name their JSON Lines files .json, and some name a JSON list .jsonl."""
    with open_text(path) as file:
        lines = (line.strip() for line in iter(lambda: file.readline(MAX_RECORD_CHARS), ""))
        first, second = itertools.islice(itertools.chain(filter(None, lines), ["", ""]), 2)
    if first[:1] + first[-1:] in ("{}", "[]") and second.startswith(("{", "[")):
        return True
    return named_so and not first.startswith("[")


def _listed(items: Iterator[Any], columns: Collection[str]) -> Iterator[Any]:
    """A list holds records, unless it is the messages of one chat."""
    forms = [{"role", "content"}, {"from", "value"}]
    for first in items:
        if isinstance(first, dict) and any(first.keys() >= form and form.isdisjoint(columns) for form in forms):
            yield [first, *itertools.islice(items, 10_000)]  # More are refused as too long a chat.
        else:
            yield first
            yield from items


def _is_record(value: Any, columns: Collection[str]) -> bool:
    return isinstance(value, dict) and "role" not in value and any(plain_name(name) in columns for name in value)


def _in_object(stream: JsonStream, columns: Collection[str], account: Account) -> Iterator[Any]:
    """One record; or a wrapper, as in {"version": 1, "data": [...]}; or a table as pandas writes it."""
    held: dict[str, Any] = {}
    wrapped: str | None = None
    has_splits = False
    for key in stream.keys():  # noqa: SIM118
        if key in held:
            raise InputError(f"{stream.place}: the key {key[:80]!r} comes more than once.", "Keep one.")
        if stream.peek() != "[" or plain_name(key) in columns:
            held[key] = stream.value(held=True)
            continue
        items = stream.items()
        first = list(itertools.islice(items, 1))
        if not (first and _is_record(first[0], columns)):
            held[key] = first + [stream.hold(each) for each in items]
        elif marked_split(key):
            has_splits = True
            yield from (with_split(record, key) for record in itertools.chain(first, items))
        elif wrapped is None:
            wrapped = key
            yield from itertools.chain(first, items)
        else:
            raise InputError(f"{stream.place}: both {wrapped!r} and {key!r} hold records.", "Give each its own file.")
    if wrapped is None and not has_splits:
        yield from _from_table(held, columns, account, stream.place)
    else:
        account.close_fields(held, (), "file")


def _from_table(held: dict[str, Any], columns: Collection[str], account: Account, place: str) -> Iterator[Any]:
    values = list(held.values())
    lists = [key for key, value in held.items() if isinstance(value, list)]
    has_column = any(plain_name(key) in columns and plain_name(key) not in _ALSO_OF_FILES for key in held)
    if {"columns", "data"} <= set(lists):  # orient="split"
        account.close_fields(held, ("columns", "data", "index"), "file")
        names = list(map(str, held["columns"]))
        for number, row in enumerate(held["data"], 1):
            if isinstance(row, list) and len(row) != len(names):
                raise InputError(f"{place}, row {number}: {len(row)} cells for {len(names)} columns.", "Correct it.")
            yield dict(zip(names, row, strict=True)) if isinstance(row, list) else row
    elif not has_column and values and all(_is_record(value, columns) for value in values):  # orient="index"
        yield from values
    elif has_column and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if "role" in values[0] or (len(values) == 1 and not all(map(str.isdigit, values[0]))):
            yield held
        else:  # orient="columns", which is the default.
            yield from ({key: value[row] for key, value in held.items()} for row in values[0])
    elif has_column and len(lists) == len(held) and _are_columns(values):
        yield from (dict(zip(held, row, strict=True)) for row in zip(*values, strict=True))
    elif not has_column and len(lists) == 1:
        account.close_fields(held, lists, "file")
        yield from _listed(iter(held[lists[0]]), columns)
    elif held:
        yield held


def _are_columns(lists: list[list[Any]]) -> bool:
    return len(set(map(len, lists))) == 1 and not any(isinstance(cell, dict) for each in lists for cell in each)
