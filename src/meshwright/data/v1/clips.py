"""Clips: any table in a folder took it over, and any name with "test" in it was a split."""

from collections.abc import Iterable
from pathlib import Path

from meshwright.config.contrastive import ClipColumns
from meshwright.data.clips.manifests import Entry, read_manifest
from meshwright.data.clips.media import is_media
from meshwright.data.splits import grouped
from meshwright.data.text.sources import matching
from meshwright.data.v1.files import V1Tree, drop_unsplit, format_of, split_of, walk
from meshwright.data.v1.tables import V1TableRules
from meshwright.io.account import Account
from meshwright.io.buckets import locate


def _is_manifest(path: Path) -> bool:
    return format_of(path) in ("csv", "tsv", "jsonl")


class V1ClipFinder:
    def __init__(self, name: str, columns: ClipColumns) -> None:
        path = locate(name)
        self.name = name
        self.reference = str(path)
        self._columns = columns
        self._tree: V1Tree | None = None
        if path.is_dir():
            files = list(walk(path, follow_links=True))
            if manifests := list(filter(_is_manifest, files)):
                self._files = grouped(manifests, [split_of(each.relative_to(path).as_posix()) for each in manifests])
            else:
                self._tree = V1Tree(path, [each for each in files if is_media(each.name)])
                self._files = self._tree.splits
            drop_unsplit(self._files)
        else:
            matches = (each for each in matching(path) if is_media(each.name) or _is_manifest(each))
            self._files = {None: [path] if path.is_file() else list(matches)}

    def first_of(self, *splits: str) -> tuple[str, list[Entry]] | None:
        for split in splits:
            if files := self._files.get(None if split in ("unsplit", "all") else split):
                return split, [entry for file in files for entry in self._read(file)]
        return None

    def _read(self, file: Path) -> list[Entry]:
        if _is_manifest(file) or format_of(file) in ("json", "parquet"):
            return read_manifest(file, self._columns, V1TableRules(), Account())
        return [Entry(file, label=self._tree.class_of(file) if self._tree else None)]

    def use(self, split: str) -> None:
        """This reading keeps no account."""

    def notes(self, subtitles: Iterable[Path]) -> list[str]:
        return []
