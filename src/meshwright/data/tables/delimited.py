"""Reads CSV and TSV files: finds the header and the separator, and whether quotation marks are text."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.data.tables.fields import Records, plain_name
from meshwright.errors import InputError
from meshwright.io.account import Account, is_empty
from meshwright.io.file_types import MAX_RECORD_CHARS, open_text, read_lines

HEADER_SEARCH_LINES = 50
MAX_SEPARATORS = 3_000_000  # In a line. Each may become a cell.
_FIX = 'Put quotes around a cell that holds a separator, a quote or a line break, and write " inside it as "".'
_ENCLOSED = re.compile(r'"(?:[^"]++|"")*+"')


def read_delimited(
    path: Path, is_tsv: bool, columns: Collection[str], account: Account, quoted: bool | None
) -> Records:
    """`quoted` says whether quotation marks enclose cells. If it is None, they do unless tabs separate those."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    separators = "\t,;|" if is_tsv else ",;\t|"
    with open_text(path) as file:
        lines = _within_limit(read_lines(file, path), separators, path)
        start = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        if not "".join(start).strip():
            return
        skipped, separator = _find_header(start, separators, columns)
        title = [line for line in start[:skipped] if line.strip(separators + " \n") and not line.startswith("sep=")]
        account.tally("skipped", "line", "above the header", [repr(line.strip()[:40]) for line in title], len(title))
        if quoted is None:
            is_lone_tsv = is_tsv and separator not in start[skipped]
            separator = "\t" if is_lone_tsv else separator
            quoted = separator != "\t" or _is_quoted(path, skipped, account)
        reader = csv.reader(
            itertools.chain(start[skipped:], lines),
            delimiter=separator,
            # A space after each separator is layout if the header has it too; otherwise it belongs to the text.
            skipinitialspace=f"{separator} " in start[skipped],
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        yield from under_header(_numbered(reader, skipped, path), path, columns, account)


def _within_limit(lines: Iterable[str], separators: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_SEPARATORS and sum(map(line.count, separators)) > MAX_SEPARATORS:
            raise InputError(f"{path}, line {number}: over the limit of {MAX_SEPARATORS:,} separators.", _FIX)
        yield line


def _numbered(reader: Any, skipped: int, path: Path) -> Iterator[tuple[str, list[str]]]:
    line = skipped + 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is not closed where it should be ({error}).", _FIX) from error


def under_header(
    rows: Iterator[tuple[str, Sequence[Any]]], path: Path, columns: Collection[str], account: Account
) -> Records:
    """The rows after the first, as records with the first's names."""
    place, header = next(rows)
    names: dict[str, None] = {}
    for number, cell in enumerate(map(str, header), 1):
        if cell in names and plain_name(cell) in columns:
            raise InputError(f"{path}, {place}: two columns are named {cell!r}.", "Rename one.")
        names[cell if cell.strip() and cell not in names else f"{cell} (column {number})".strip()] = None
    for place, cells in rows:
        if not all(map(_is_blank, cells[len(header) :])):
            raise InputError(f"{path}, {place}: {len(cells)} cells under a header of {len(header)}.", _FIX)
        if cells == header:
            account.skip("row", "repeating the header", place)
        elif not all(map(_is_blank, cells)):
            yield place, dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else is_empty(cell)


@dataclass
class _Quotes:
    """What the quotation marks in a TSV file look like."""

    present: bool = False
    doubled: bool = False  # Within an enclosed cell, as only a program that quotes would write them.
    bare: bool = False  # In the middle of a cell, as no such program would.
    opening: bool = False  # A cell starts with one, and does not end on its line.
    ragged: bool = False  # Without quoting, a row would have too few or too many cells.
    swallowing: bool = False  # With quoting, a cell would hold what looks like a whole row.
    needless: bool = False  # Around a plain cell, in a column where others have none.


def _survey(lines: Iterable[str], num_tabs: int) -> _Quotes:
    quotes = _Quotes()
    is_inside = False
    needless_columns = set()
    unquoted_columns = set()
    for line in filter(str.strip, lines):
        quotes.present |= '"' in line
        quotes.ragged |= line.count("\t") != num_tabs and (quotes.opening or '"' in line)
        quotes.swallowing |= is_inside and line.partition('"')[0].count("\t") == num_tabs > 0
        is_inside ^= line.count('"') % 2 == 1
        for column, cell in enumerate(line.split("\t")):
            opens = cell.startswith('"')
            if opens and _ENCLOSED.fullmatch(cell):
                quotes.doubled |= '""' in cell[1:-1]
                if not re.search(r'[",]', cell[1:-1]):
                    needless_columns.add(column)
            elif opens and _ENCLOSED.fullmatch(f'{cell}"'):
                quotes.opening = True
                quotes.doubled |= '""' in cell[1:]
            elif cell:
                unquoted_columns.add(column)
                quotes.bare |= '"' in cell and not quotes.opening
    quotes.needless = not needless_columns.isdisjoint(unquoted_columns)
    return quotes


def _is_quoted(path: Path, skipped: int, account: Account) -> bool:
    """Plain TSV has no quoting, but spreadsheets and pandas quote as in CSV. Only the whole file tells them apart."""
    with open_text(path) as file:
        lines = (line.rstrip("\n") for line in itertools.islice(read_lines(file, path), skipped, None))
        header = next(lines)
        if '"' in header:
            return True
        quotes = _survey(lines, header.count("\t"))
    if quotes.bare or quotes.doubled or not quotes.present:
        return not quotes.bare
    if (quotes.ragged and quotes.swallowing) or (quotes.opening and not quotes.ragged and "\t" not in header):
        raise InputError(
            f"{path} has a quotation mark that could be text, or open a cell of several lines.",
            "Choose with --set data.quoted=false or data.quoted=true, or save it as .csv or .jsonl.",
        )
    quoted = quotes.ragged or not (quotes.opening or quotes.needless)
    reading, other = ("enclose cells", "false") if quoted else ("are text", "true")
    account.guess(f"the quotation marks in {path.name} {reading}. If not, set data.quoted={other}")
    return quoted


def _find_header(lines: list[str], separators: str, columns: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""

    def merit(choice: tuple[int, str]) -> tuple[int, int, int, bool]:
        skipped, separator = choice
        header = next(csv.reader(lines[skipped : skipped + 1], delimiter=separator, skipinitialspace=True), [])
        num_known = len({plain_name(cell) for cell in header} & set(columns))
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
