"""The columns of a table that lists files: which is which, their labels, and where the files are."""

import collections
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.data.folders import list_files
from meshwright.data.splits import Tree
from meshwright.data.tables.fields import Records, plain_name
from meshwright.data.tables.records import read_records
from meshwright.errors import InputError
from meshwright.io.account import Account, is_missing

_TICKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False, "": False}


class NoColumn(InputError):
    """In a folder, such a table is taken to be about something else."""


@dataclass(frozen=True)
class TableRules:
    """The parts of reading a table that have changed between releases. data/v1 has the earlier ones."""

    splits: bool | None = None  # These three are the settings.
    quoted: bool | None = None
    multi_label: bool | None = None
    version = 2

    def records(self, path: Path, columns: Collection[str], account: Account) -> Records:
        return read_records(path, columns, account, self.quoted)

    def files(self, folder: Path) -> Iterable[Path]:
        return list_files(folder, Account())

    def sees(self, name: str) -> bool:
        """Whether files of this type are known."""
        return True

    def in_archive(
        self, names: Sequence[str], by_folder: bool, account: Account
    ) -> list[tuple[str | None, str | None]]:
        """The class and the split of each file in an archive. `by_folder` says that nothing else gives a class."""
        files = [Path("/", name) for name in names]
        tree = Tree(Path("/"), files, self.splits, by_folder)
        splits = list(map(tree.split_of, files))
        if by_folder and len(set(splits)) == 1 and not any(map(tree.class_of, files)):  # A shard of one class.
            return [(file.parent.name, None) for file in files]
        account.merge(tree.account)
        if by_folder and tree.nested_example:
            account.guess("in a tar file, the innermost folders are taken for the classes")
        return [(tree.class_of(file) and file.parent.name, split) for file, split in zip(files, splits, strict=True)]

    def is_missing(self, value: Any) -> bool:
        return is_missing(value)

    def whole(self, text: str) -> str:
        """A spreadsheet may write the class or the file 3 as 3.0. With three zeros it may be a thousand."""
        return re.sub(r"^(\d+)[.,](?!000$)0+$", r"\1", text)

    def label(self, value: Any, place: str) -> str | None:
        """A list of labels comes as its JSON."""
        parts = value if isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in parts):
            raise InputError(f"{place}: the label is {str(value)[:60]}.", "Give a class's name, or a list of names.")
        labels = list(filter(None, (self.whole(str(each).strip()) for each in parts if not self.is_missing(each))))
        if isinstance(value, list) and len(labels) != 1:
            return json.dumps(labels, ensure_ascii=False)
        return labels[0] if labels else None

    def tick_columns(self, path: Path, known: Collection[str]) -> set[Any]:
        """With `multi_label`, a table may have a column for each class, of which most values are ticks, such as 1."""
        lead = collections.Counter[Any]()  # Of a column's ticks over its other values.
        for _, record in self.records(path, known, Account()) if self.multi_label else ():
            for name, value in record.items() if isinstance(record, dict) else ():
                if not self.is_missing(value) and str(value).strip():
                    lead[name] += -1 if self._tick(value) is None else 1
        return set(+lead)

    def ticked(self, record: Mapping[Any, Any], columns: Collection[Any], place: str) -> list[str]:
        ticks = {name: self._tick(value) for name, value in record.items() if name in columns}
        for name, tick in ticks.items():
            if tick is None:
                raise InputError(
                    f"{place}: {name!r} is {str(record[name])[:40]!r}, in a column that marks a class with 1 and 0.",
                    "Correct it, or delete the row or the column.",
                )
        return [str(name).strip() for name, tick in ticks.items() if tick]

    def _tick(self, value: Any) -> bool | None:
        return False if self.is_missing(value) else _TICKS.get(self.whole(str(value).strip().lower()))


def spellings(named: str | None, usual: Sequence[str]) -> list[str]:
    """The name that the user gave, or else the usual ones."""
    return [plain_name(named)] if named else list(usual)


def find_column(
    header: Iterable[str], kind: str, named: str | None, usual: Sequence[str], path: Path, needed: bool
) -> str | None:
    present = {plain_name(name): name for name in header}
    found = next((present[key] for key in spellings(named, usual) if key in present), None)
    if found is None and (needed or named):
        raise NoColumn(
            f"{path} has no {kind} column among {', '.join(map(repr, list(present.values())[:12]))}.",
            f"Rename a column to {usual[0]!r}, or name yours with the setting data.columns.{kind}=NAME",
        )
    return found


class Locator:
    """Finds what a table calls a file: a path from the table's folder, or else the one file of that name below."""

    def __init__(self, table: Path, is_wanted: Callable[[str], bool], rules: TableRules) -> None:
        self._folder = table.parent
        self._is_wanted = is_wanted
        self._rules = rules

    @functools.cached_property
    def _by_name(self) -> Mapping[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for file in self._rules.files(self._folder):
            for name in (file.name, file.stem) if self._is_wanted(file.name) else ():
                found.setdefault(name.lower(), []).append(file)
        return found

    def __call__(self, written: str, place: str) -> Path:
        path = self._folder / written.strip().replace("\\", "/")
        if path.is_file():
            return path
        matches = self._by_name.get(path.name.lower()) or self._by_name.get(self._rules.whole(path.name), [])
        if "/" in written.replace("\\", "/"):
            matches = [each for each in matches if each.parent.name.lower() == path.parent.name.lower()]
        if len(matches) > 1:
            raise InputError(f"{place}: {written!r} could be {matches[0]} or {matches[1]}.", "Write its folder too.")
        return matches[0] if matches else path
