"""Reads CSV and TSV files: finds the header and the separator, and whether quotation marks are text."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from meshwright.account import Account, is_empty
from meshwright.data.fields import Records, plain_name
from meshwright.data.file_types import MAX_RECORD_CHARS, open_text, read_lines
from meshwright.errors import InputError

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


def _is_quoted(path: Path, skipped: int, account: Account) -> bool:
    """Plain TSV has no quoting, but spreadsheets and pandas quote as in CSV. Only the whole file tells them apart."""
    has_quotes = is_needed = has_bare = has_needless = has_open = False
    with open_text(path) as file:
        lines = (line.rstrip("\n") for line in itertools.islice(read_lines(file, path), skipped, None))
        header = next(lines)
        if '"' in header:
            return True
        for line in lines:
            if line.strip() and line.count("\t") != header.count("\t") and (has_open or '"' in line):
                is_needed = True  # A cell holds a tab or a line break.
            for cell in line.split("\t") if '"' in line else ():
                has_quotes |= '"' in cell
                if _ENCLOSED.fullmatch(cell):
                    is_needed |= '""' in cell[1:-1]
                    has_needless |= not re.search(r'[",]', cell[1:-1])
                elif _ENCLOSED.fullmatch(f'{cell}"'):
                    has_open = True
                elif '"' in cell and not has_open:
                    has_bare = True  # No program that quotes would have written this.
    if has_open and "\t" not in header and not (has_bare or is_needed):
        raise InputError(
            f"{path} has one column, and a quotation mark that could be text, or open a cell of several lines.",
            "Choose with --set data.quoted=false or data.quoted=true, or save it as .csv or .jsonl.",
        )
    quoted = not has_bare and (is_needed or not (has_open or has_needless))
    if has_quotes and not (has_bare or is_needed):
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
