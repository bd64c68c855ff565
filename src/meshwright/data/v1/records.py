"""Records: every TSV was quoted, and JSON's numbers, NaN and Parquet's nulls came through as Python has them."""

import json
from collections.abc import Collection
from pathlib import Path

from meshwright.data.tables.delimited import read_delimited
from meshwright.data.tables.fields import Records
from meshwright.data.tables.json_files import has_a_record_a_line
from meshwright.data.tables.records import read_parquet_rows
from meshwright.io.account import Account
from meshwright.io.file_types import format_of, open_text


def read_records(path: Path, columns: Collection[str]) -> Records:
    file_format = format_of(path)
    if file_format == "parquet":
        return read_parquet_rows(path, columns, maps_as_pairs=True)
    if file_format in ("json", "jsonl"):
        return _json(path, has_a_record_a_line(path, file_format == "jsonl"), columns)
    return read_delimited(path, file_format == "tsv", columns, Account(), quoted=True)


def _json(path: Path, by_line: bool, columns: Collection[str]) -> Records:
    with open_text(path) as file:
        if by_line:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            yield from ((f"line {number}", json.loads(line.rstrip(), strict=False)) for number, line in lines)
            return
        value = json.loads(file.read().strip() or "[]", strict=False)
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
