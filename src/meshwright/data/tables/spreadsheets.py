"""Reads the sheets of an Excel workbook as records."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import python_calamine

from meshwright.data.splits import splits_of
from meshwright.data.tables.delimited import HEADER_SEARCH_LINES, under_header
from meshwright.data.tables.fields import Records, plain_name
from meshwright.errors import InputError, first_line
from meshwright.io.account import Account

MAX_UNPACKED_BYTES = 2**27
MAX_CELLS = 2**22  # Of a sheet, up to its last row and its last column. The parser holds them all, empty or not.
_SHARED_TEXT = re.compile(rb"<(?:\w{1,20}:)?si[ />]")
_TEXT_CELL = re.compile(rb'\bt="s"[^>]{0,200}>\s{0,200}<(?:\w{1,20}:)?v>(\d{1,9})')
_HIDDEN_ROW = re.compile(rb'<(?:\w{1,20}:)?row [^>]{0,400}?\bhidden="(?:1|true)"')
_FORMATTED = re.compile(rb'<(?:\w{1,20}:)?xf [^>]{0,400}?\bnumFmtId="(?!0"|49")')  # Those are General and Text.
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]{0,200}?\br="([A-Z]{1,3})(\d{1,9})"[^>]{0,200}(?<!/)>')


def read_workbook(path: Path, columns: Collection[str], account: Account) -> Iterator[tuple[str | None, Records]]:
    """Each sheet's records, with the split that the sheet is named after."""
    try:
        _inspect(path, account)
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            yield from _sheets(workbook, path, columns, account)
    except (python_calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{path} is not a whole Excel workbook ({first_line(error)}).", "Save it again as .xlsx, with no password."
        ) from error


def _inspect(path: Path, account: Account) -> None:
    """Refuses a workbook that is too large, and tells of what the parser will not."""
    fix = "Delete what lies outside the table, or save it as .csv, which is read a row at a time."
    too_large = InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**20} MiB.", fix)
    with zipfile.ZipFile(path) as archive:
        parts = [each for each in archive.infolist() if each.filename.lower().endswith(".xml")]
        if sum(each.file_size for each in parts) > MAX_UNPACKED_BYTES:
            raise too_large
        # A cell names its text by number, and the parser gives each cell a copy.
        shared = b"".join(archive.read(each) for each in parts if each.filename.lower().endswith("sharedstrings.xml"))
        starts = [*(match.start() for match in _SHARED_TEXT.finditer(shared)), len(shared)]
        for part in parts:
            content = archive.read(part)
            letters = set()
            num_rows = 0
            account.tally("includes", "hidden row", f"of {path.name}", count=len(_HIDDEN_ROW.findall(content)))
            if _FORMATTED.search(content):
                account.guess(f"numbers and dates in {path.name} are read without their formats, so that 15% is 0.15")
            numbers = (int(cell[1]) for cell in _TEXT_CELL.finditer(content))
            if sum(starts[each + 1] - starts[each] for each in numbers if each + 1 < len(starts)) > MAX_UNPACKED_BYTES:
                raise too_large
            for cell in _FILLED_CELL.finditer(content):
                letters.add(cell[1])
                num_rows = max(num_rows, int(cell[2]))
            if max(map(_column_number, letters), default=0) * num_rows > MAX_CELLS:
                raise InputError(f"{path} has a sheet that spans more than the limit of {MAX_CELLS:,} cells.", fix)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _sheets(
    workbook: Any, path: Path, columns: Collection[str], account: Account
) -> Iterator[tuple[str | None, Records]]:
    visible = python_calamine.SheetVisibleEnum.Visible
    account.skip("hidden sheet", "", *(each.name for each in workbook.sheets_metadata if each.visible != visible))
    names = [each.name for each in workbook.sheets_metadata if each.visible == visible]
    splits = dict(zip(names, splits_of([name.replace("/", " ") for name in names], True), strict=True))

    found = {name: _find_header(_rows(workbook, name, HEADER_SEARCH_LINES), columns) for name in names}
    account.skip("sheet", "with nothing near its top", *(name for name in names if not found[name]))
    headers = {name: header for name, header in found.items() if header}
    # If no sheet has a known column, the first is read all the same, so that the error names its columns.
    chosen = [name for name, (num_known, _) in headers.items() if num_known] or list(headers)[:1]
    account.skip("sheet", "with no known column", *(name for name in headers if name not in chosen))
    if len(chosen) > 1:
        account.tally("reads", "sheet", f"of {path.name}", chosen, len(chosen))
    for name in chosen:
        rows = _rows(workbook, name)
        skipped = headers[name][1]
        account.tally("skipped", "row", "above the header", count=sum(map(any, rows[:skipped])))
        placed = ((f"sheet {name}, row {number}", row) for number, row in enumerate(rows, 1))
        yield splits[name], under_header(itertools.islice(placed, skipped, None), path, columns, account)


def _rows(workbook: Any, name: str, most: int | None = None) -> list[list[Any]]:
    rows = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False, nrows=most)
    return [list(map(_as_typed, row)) for row in rows]


def _as_typed(cell: Any) -> Any:
    """A workbook holds every number as a float, and every date with a time."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else float(f"{cell:.15g}")
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return cell


def _find_header(rows: Sequence[Sequence[Any]], columns: Collection[str]) -> tuple[int, int] | None:
    """How many known names the header has, and the number of rows above it."""
    merits = {}
    for index, row in enumerate(rows):
        if num_filled := sum(cell != "" for cell in row):
            num_known = len({plain_name(str(cell)) for cell in row} & set(columns))
            is_below_data = any(sum(cell != "" for cell in above) >= max(2, num_filled) for above in rows[:index])
            merits[index] = (0 if is_below_data and num_known == 1 else num_known, -index)
    if not merits:
        return None
    num_known, negated_index = max(merits.values())
    return num_known, -negated_index
