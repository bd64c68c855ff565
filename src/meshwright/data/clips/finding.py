"""Turns what the user named into entries, from the split that is wanted."""

from pathlib import Path

from meshwright.buckets import is_url, locate
from meshwright.config.contrastive import ClipColumns
from meshwright.data.clips.manifests import Entry, read_manifest
from meshwright.data.clips.media import is_media
from meshwright.data.sources import format_of, matching, walk
from meshwright.data.splits import Tree, drop_unsplit, grouped, split_of
from meshwright.errors import InputError

_KNOWN = "Give video or sound files, a folder of them with .srt or .vtt subtitles, or a CSV or JSONL file of paths."


def _is_manifest(path: Path) -> bool:
    return format_of(path) in ("csv", "tsv", "jsonl")


class ClipSource:
    """A file, a pattern or a folder. Only a folder has splits."""

    def __init__(self, name: str, columns: ClipColumns) -> None:
        if is_url(name):
            raise InputError(f"Clips are not read from {name}.", "Copy them to this machine, or mount the bucket.")
        path = locate(name)
        self.name, self.reference, self._columns = name, str(path), columns
        self._tree: Tree | None = None  # If folders may name classes.
        if path.is_dir():
            files = list(walk(path, follow_links=True))
            if manifests := list(filter(_is_manifest, files)):
                self._files = grouped(manifests, [split_of(each.relative_to(path).as_posix()) for each in manifests])
            else:
                self._tree = Tree(path, [each for each in files if is_media(each.name)])
                self._files = self._tree.splits
            drop_unsplit(self._files, name)
        elif named := [path] if path.is_file() else [each for each in matching(path) if self._is_data(each)]:
            self._files = {None: named}
        else:
            raise InputError(f"There is no file or folder {name}.", _KNOWN)
        if not self._files:
            raise InputError(f"{name} holds no video or sound files.", _KNOWN)

    @staticmethod
    def _is_data(path: Path) -> bool:
        return is_media(path.name) or _is_manifest(path)

    def first_of(self, *splits: str) -> tuple[str, list[Entry]] | None:
        """The first of these splits that there is, with a name. `unsplit` is data that names none."""
        for split in splits:
            files = [file for key, files in self._files.items() if split in (key or "unsplit", "all") for file in files]
            if files:
                name = self.name if split in ("unsplit", "all") else f"{self.name} ({split})"
                return name, [entry for file in files for entry in self._read(file)]
        return None

    def _read(self, file: Path) -> list[Entry]:
        if _is_manifest(file) or format_of(file) in ("json", "parquet"):
            return read_manifest(file, self._columns)
        return [Entry(file, label=self._tree.class_of(file) if self._tree else None)]


def listed(sources: list[ClipSource], *splits: str) -> tuple[str, list[Entry]]:
    """Of each source, the first of these splits that it has. With a name for them all."""
    names, entries = [], []
    for source in sources:
        found = source.first_of(*splits)
        if found is None:
            raise InputError(f"{source.name} has no {splits[0]} split.", "Name the files or the folder that you want.")
        names.append(found[0])
        entries += found[1]
    name = ", ".join(names) if len(names) <= 3 else f"{len(names):,} paths"
    if not entries:
        raise InputError(f"{name} lists no recordings.", _KNOWN)
    return name, entries
