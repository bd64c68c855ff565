"""The columns of a table that lists files: which is which, their labels, and where the files are."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.data.sources import walk
from meshwright.errors import InputError


def spellings(named: str | None, usual: Sequence[str]) -> list[str]:
    """In lower case: the name that the user gave, or else the usual ones."""
    return [each for name in ([named.lower()] if named else usual) for each in (name, name.replace("_", " "))]


def find_column(
    header: Iterable[str], kind: str, named: str | None, usual: Sequence[str], path: Path, needed: bool
) -> str | None:
    present = {name.strip().lower().replace(" ", "_"): name for name in header}
    keys = (each.replace(" ", "_") for each in spellings(named, usual))
    found = next((present[key] for key in keys if key in present), None)
    if found is None and (needed or named):
        raise InputError(
            f"{path} has no {kind} column among {', '.join(map(repr, list(present.values())[:12]))}.",
            f"Call one {usual[0]}, or name the column: data.columns.{kind}=NAME",
        )
    return found


def _whole(text: str) -> str:
    """A spreadsheet may write the class or the file 3 as 3.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def label_text(value: Any, place: str) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"{place}: the label is {str(value)[:60]}, and an example has one class.", "Keep one.")
    return None if value is None else _whole(str(value).strip()) or None


class Locator:
    """Finds what a table calls a file: a path from the table's folder, or else the one file of that name below."""

    def __init__(self, table: Path, is_wanted: Callable[[str], bool]) -> None:
        self._folder, self._is_wanted = table.parent, is_wanted

    @functools.cached_property
    def _by_name(self) -> Mapping[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for file in walk(self._folder):
            for name in (file.name, file.stem) if self._is_wanted(file.name) else ():
                found.setdefault(name.lower(), []).append(file)
        return found

    def __call__(self, written: str, place: str) -> Path:
        path = self._folder / written.strip().replace("\\", "/")
        if path.is_file():
            return path
        matches = self._by_name.get(path.name.lower()) or self._by_name.get(_whole(path.name), [])
        if "/" in written.replace("\\", "/"):
            matches = [each for each in matches if each.parent.name.lower() == path.parent.name.lower()]
        if len(matches) > 1:
            raise InputError(f"{place}: {written!r} could be {matches[0]} or {matches[1]}.", "Write its folder too.")
        return matches[0] if matches else path
