"""A folder of images or recordings: whether its subfolders or its tables say what they are, and their splits."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from meshwright.data.columns import NoColumn
from meshwright.data.folders import close_files, list_files, shown
from meshwright.data.splits import Tree, grouped, mentioned_split, skipped_split, splits_of
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import format_of

_RESULTS = re.compile(r".*(submission|prediction)", re.IGNORECASE)  # Such tables hold guesses, or blanks.
_CHOICE = "Choose with data.labels=table or data.labels=folders."


class Row(Protocol):
    @property
    def file(self) -> Path | None: ...
    @property
    def label(self) -> str | None: ...
    @property
    def split(self) -> str | None: ...
    @property
    def _replace(self) -> Callable[..., Any]: ...


R = TypeVar("R", bound=Row)
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class SplitSource(Protocol[T_co]):
    name: str
    reference: str

    def first_of(self, *splits: str) -> tuple[str, T_co] | None:
        """The first of these splits that there is. `unsplit` is data that names none."""

    def use(self, split: str) -> None: ...


def take_from_each(sources: Sequence[SplitSource[T]], splits: Sequence[str]) -> tuple[list[str], list[T]]:
    """Of each source, the first of these splits that it has, and a name for that."""
    names = []
    parts = []
    for source in sources:
        found = source.first_of(*splits)
        if found is None:
            raise InputError(
                f"{source.name} has no {splits[0]} split.",
                "Name the files or the folder that you want, or take all of it with data.splits=false.",
            )
        split, part = found
        source.use(split)
        names.append(source.name if split in ("unsplit", "all") else f"{source.name} ({split})")
        parts.append(part)
    return names, parts


def is_table(path: Path) -> bool:
    return format_of(path) in ("csv", "tsv", "jsonl", "xlsx")


def is_about_labels(table: Path) -> bool:
    return bool(re.search(r"label|annotation|metadata", table.name, re.IGNORECASE) or mentioned_split(table.name))


def by_split(rows: Sequence[R], choice: bool | None) -> dict[str | None, list[R]]:
    """`choice` is the setting `data.splits`."""
    return grouped(rows, [None if choice is False else row.split for row in rows])


class MediaFolder(Generic[R]):
    def __init__(
        self, root: Path, is_media: Callable[[str], bool], splits: bool | None, with_classes: bool, account: Account
    ) -> None:
        self.root = root
        self._splits = splits
        self._account = account
        self.files = list_files(root, account)
        self.media = [each for each in self.files if is_media(each.name)]
        self._is_media = is_media
        self._by_path = {os.path.normpath(each): each for each in self.media}
        self._used: set[Path] = set()
        self.without_columns: dict[Path, NoColumn] = {}  # Tables, once they have been read.
        self.tree = Tree(root, self.media, splits, with_classes)

    def own_file(self, row: Row) -> Path | None:
        """The file in this folder that a table's row lists."""
        return self._by_path.get(os.path.normpath(row.file)) if row.file else None

    def note_classes(self) -> None:
        """Once the folders have been chosen to give the classes."""
        self._account.merge(self.tree.account)
        if self.tree.has_classes and self.tree.nested_example:
            outer, inner = self.tree.nested_example
            self._account.guess(
                f"outer folders such as {outer} are the classes, and not those inside them, such as {inner}. "
                "To go by those, list the outer ones in data.path"
            )

    def use(self, files: Iterable[Path | None]) -> None:
        self._used.update(self._by_path.get(os.path.normpath(each), each) for each in files if each)

    def unused(self) -> list[Path]:
        return [each for each in self.files if each not in self._used]

    def close(self) -> Account:
        """Names the files that nothing has used."""
        account = Account()
        left = self.unused()
        account.skip("table", "", *(shown(each, self.root) for each in left if is_table(each)))
        rest = [each for each in left if not is_table(each)]
        media = [each for each in rest if self._is_media(each.name)]
        close_files(account, self.root, media, (), "beside the data set's own")
        close_files(account, self.root, rest, set(media), "of other types")
        return account

    def read_tables(
        self, read: Callable[[Path, Account], list[R]], has_containers: bool = False
    ) -> tuple[list[R], Account, list[Path]]:
        """The rows of the tables that list files, each with its split; what reading them left out; and the tables."""
        only_tables = not (self.media or has_containers)
        tables: dict[Path, tuple[list[R], Account]] = {}
        for table in (each for each in self.files if is_table(each) and not _RESULTS.match(each.name)):
            account = Account()
            try:
                rows = read(table, account)
            except NoColumn as error:
                self.without_columns[table] = error
                continue
            except InputError as error:
                if is_about_labels(table) or not (self.tree.has_classes or has_containers):
                    raise
                self._account.guess(f"a table is left out, as it cannot be read: {error.problem.rstrip('.')}")
                continue
            if only_tables or any(row.file and row.file.is_file() for row in rows):
                tables[table] = rows, account
            elif rows and rows[0].file:
                missing = shown(rows[0].file, self.root)
                self._account.guess(
                    f"none of the files that {shown(table, self.root)} lists is here, such as {missing!r}"
                )
        if self.without_columns and only_tables and not tables:
            raise next(iter(self.without_columns.values()))

        splits = dict(zip(tables, splits_of([shown(each, self.root) for each in tables], self._splits), strict=True))
        if "train" in splits.values():
            splits = {table: split for table, split in splits.items() if split}
        found = []
        merged = Account()
        for table, split in splits.items():
            rows, account = tables[table]
            merged.merge(account)
            found += [row._replace(split=row.split or split or self._folder_split(row)) for row in rows]
        return found, merged, list(splits)

    def _folder_split(self, row: Row) -> str | None:
        file = self.own_file(row)
        return self.tree.split_of(file) if file else None

    def unlisted(self, rows: Sequence[R]) -> list[Path]:
        listed = set(map(self.own_file, rows))
        return [each for each in self.media if each not in listed]

    def table_wins(self, rows: Sequence[R], tables: Sequence[Path]) -> bool:
        """Where both the subfolders and a table could give the classes. If neither clearly does, it refuses."""
        pairs = [(file, row.label) for row in rows if row.label and (file := self.own_file(row))]
        pairs_of_names = {(self.tree.class_of(file), label) for file, label in pairs}
        folders = {folder for folder, _ in pairs_of_names}
        labels = {label for _, label in pairs_of_names}
        agrees = all((folder or "").casefold() == label.casefold() for folder, label in pairs_of_names)
        numbers_them = all(map(str.isdigit, labels)) and len(pairs_of_names) == len(folders) == len(labels)
        if agrees or numbers_them:  # Then it adds nothing, unless it also gives splits.
            return any(row.split != self._folder_split(row) for row in rows) and self._splits is not False
        name = shown(tables[0], self.root)
        if not folders.isdisjoint(labels) or 2 * len(pairs) < len(self.media):
            file, label = next((file, label) for file, label in pairs if self.tree.class_of(file) != label)
            raise InputError(
                f"In {self.root}, both the folders and {name} could give the classes: "
                f"it labels {shown(file, self.root)} as {label!r}.",
                _CHOICE,
            )
        self._account.guess(f"the classes come from {name}, not from the folders' names. {_CHOICE[:-1]}")
        return True


def close_splits(groups: Mapping[str | None, Sequence[str]], noun: str, account: Account) -> None:
    """Names what is in the splits that were not used."""
    for split, names in groups.items():
        account.skip(noun, skipped_split(split), *names)
