"""Turns what the user named into entries, from the split that is wanted."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from meshwright.config.contrastive import ClipColumns
from meshwright.data.clips.manifests import Entry, read_manifest
from meshwright.data.clips.media import is_media
from meshwright.data.clips.subtitles import SUBTITLE_SUFFIXES
from meshwright.data.columns import TableRules
from meshwright.data.folders import close_files, shown
from meshwright.data.media_folders import MediaFolder, SplitSource, by_split, close_splits, is_table, take_from_each
from meshwright.data.splits import first_split
from meshwright.data.text.sources import matching
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.bucket_copies import local_copy
from meshwright.io.buckets import is_url, locate
from meshwright.io.file_types import format_of

_KNOWN = "Give video or sound files, a folder of them with .srt or .vtt subtitles, or a CSV or JSONL file of paths."


class ClipSource(SplitSource[list[Entry]], Protocol):
    def notes(self, subtitles: Iterable[Path]) -> list[str]:
        """On all that was guessed, or not used, given the subtitle files that were."""


def is_manifest(path: Path) -> bool:
    return is_table(path) or format_of(path) in ("json", "parquet")


def _is_read(path: Path) -> bool:
    return is_media(path.name) or is_manifest(path) or path.suffix.lower() in SUBTITLE_SUFFIXES


class ClipFinder:
    """A file, a pattern or a folder, here or in a bucket."""

    def __init__(
        self, name: str, columns: ClipColumns, rules: TableRules, labels: str | None, every_file: bool
    ) -> None:
        """`labels` is the setting. With `every_file`, a folder's tables leave nothing out."""
        path = locate(name)
        self.name = name
        self.reference = str(path)
        self._columns = columns
        self._account = Account()
        self._used = set[str | None]()
        self._rules = rules
        self._folder: MediaFolder[Entry] | None = None
        choice = False if every_file else rules.splits
        path = self._root = local_copy(path, _is_read, is_manifest, self._account) if is_url(name) else path
        if path.is_dir():
            self._folder = MediaFolder(path, is_media, choice, True, self._account)
            entries = self._in_folder(self._folder, labels, every_file)
        else:
            entries = [entry for file in self._named(path) for entry in self._read(file, self._account)]
        self._entries = by_split(entries, choice)
        if not entries:
            raise InputError(" ".join([f"{name} lists no video or sound files.", *self.notes(())]), _KNOWN)

    def _named(self, path: Path) -> list[Path]:
        matches = [path] if path.is_file() else matching(path)
        files = [each for each in matches if each == path or is_media(each.name) or is_table(each)]
        if not files:
            raise InputError(f"There is no file or folder {self.name}.", _KNOWN)
        others = (each for each in matches if each.suffix.lower() not in SUBTITLE_SUFFIXES)
        close_files(self._account, path.parent, others, set(files), "of other types")
        return files

    def _in_folder(self, folder: MediaFolder[Entry], labels: str | None, every_file: bool) -> list[Entry]:
        tree = folder.tree
        rows, account, tables = ([], Account(), []) if labels == "folders" else folder.read_tables(self._read)
        only_labels = all(row[1:4] == (None, None, None) for row in rows)
        if rows and only_labels and tree.has_classes and labels is None and not every_file:
            rows = rows if folder.table_wins(rows, tables) else []
        if not rows:
            folder.note_classes()
            return [Entry(file, label=tree.class_of(file), split=tree.split_of(file)) for file in folder.media]
        folder.use(tables)
        self._account.merge(account)
        unlisted = folder.unlisted(rows)
        if every_file:
            return rows + [Entry(file) for file in unlisted]
        folder.use(unlisted)
        close_files(self._account, folder.root, unlisted, (), "that no table lists")
        return rows

    def _read(self, file: Path, account: Account) -> list[Entry]:
        return read_manifest(file, self._columns, self._rules, account) if is_manifest(file) else [Entry(file)]

    def first_of(self, *splits: str) -> tuple[str, list[Entry]] | None:
        for split in splits:
            if keys := first_split(self._entries, [split]):
                return split, [entry for key in keys for entry in self._entries[key]]
        return None

    def use(self, split: str) -> None:
        self._used.update(first_split(self._entries, [split]))

    def notes(self, subtitles: Iterable[Path]) -> list[str]:
        account = Account()
        root = self._root
        account.merge(self._account)
        left = {key: entries for key, entries in self._entries.items() if key not in self._used}
        close_splits({key: [shown(one.file, root) for one in each] for key, each in left.items()}, "clip", account)
        if self._folder:
            self._folder.use([*subtitles, *(entry.file for each in self._entries.values() for entry in each)])
            unread = [each for each in self._folder.unused() if each.suffix.lower() in SUBTITLE_SUFFIXES]
            close_files(account, root, unread, (), "of subtitles that no clip takes")
            self._folder.use(unread)
            account.merge(self._folder.close())
        return account.notes(self.name)


def take_split(sources: Sequence[ClipSource], *splits: str) -> tuple[str, list[Entry]]:
    """Of each source, the first of these splits that it has. With a name for them all."""
    names, parts = take_from_each(sources, splits)
    entries = [entry for part in parts for entry in part]
    return ", ".join(names) if len(names) <= 3 else f"{len(names):,} paths", entries
