"""Streams records from JSON, CSV, Excel and Parquet files, each with its place for messages."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from meshwright.data.splits import with_split
from meshwright.data.tables.delimited import read_delimited
from meshwright.data.tables.fields import Records, plain_name
from meshwright.data.tables.json_files import read_json_records
from meshwright.data.tables.spreadsheets import read_workbook
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import format_of

_FORMULA_ERRORS = ("#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!")
UNREAD = "(not read)"  # Stands for the cells of a Parquet column that is of no use, and may be large.


def read_records(
    path: Path, columns: Collection[str], account: Account, quoted: bool | None = None, whole: bool = False
) -> Records:
    """`columns` are the plain names worth reading, unless `whole`. They also tell a table's header from its title."""
    file_format = format_of(path)
    if file_format == "parquet":
        rows = read_parquet_rows(path, None if whole else columns)
        return ((place, _without_padding(row, account)) for place, row in rows)
    if file_format == "xlsx":
        return (
            (place, with_split(record, split) if split else record)
            for split, sheet in read_workbook(path, columns, account)
            for place, record in _as_meant(sheet, path, account)
        )
    if file_format in ("json", "jsonl"):
        return read_json_records(path, file_format == "jsonl", columns, account)
    return _as_meant(read_delimited(path, file_format == "tsv", columns, account, quoted), path, account)


def _as_meant(rows: Records, path: Path, account: Account) -> Records:
    """A table without the headers that joining files leaves in it, and with a spreadsheet's errors as missing."""
    for place, row in rows:
        filled = {name: cell for name, cell in row.items() if cell != ""}
        as_names = [plain_name(str(cell)[:200].lstrip("\ufeff")) for cell in filled.values()]
        own_names = list(map(plain_name, filled))
        if len(filled) < min(2, len(row)) or sorted(as_names) != sorted(own_names):
            yield place, {name: None if cell in _FORMULA_ERRORS else cell for name, cell in row.items()}
        elif as_names == own_names:
            account.skip("row", "repeating the header", place)
        else:
            raise InputError(f"{path}, {place}: a second header, in another order.", "Give each table its own file.")


def read_parquet_rows(path: Path, columns: Collection[str] | None, maps_as_pairs: bool = False) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            others = dict.fromkeys(names, UNREAD)
            wanted = [name for name in names if columns is None or plain_name(name) in columns] or names[:1]
            batches = file.iter_batches(4, columns=wanted, use_threads=False)  # A few bytes may stand for a long row.
            rows = (
                row for batch in batches for row in batch.to_pylist(maps_as_pydicts=None if maps_as_pairs else "strict")
            )
            for number, row in enumerate(rows, 1):
                yield f"row {number}", others | row
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).", "Fetch or write it again.") from error


def _without_padding(row: dict[str, Any], account: Account) -> dict[str, Any]:
    """Parquet gives each nested object the keys of all the others in its column, as nulls."""

    def stripped(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stripped, value))
        if not isinstance(value, dict):
            return value
        if None in value.values():
            account.guess("nulls inside nested fields are taken for Parquet's padding, and left out")
        return {key: stripped(each) for key, each in value.items() if each is not None}

    return {name: stripped(value) for name, value in row.items()}
