"""Turns what the user named into a list of pictures, from the split that is wanted."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from meshwright.buckets import is_url, locate, mirror, objects_at
from meshwright.config.diffusion import CaptionColumns
from meshwright.data.hub import download_split, hub_id
from meshwright.data.pictures.arrays import IDX_PICTURES, read_cifar, read_idx
from meshwright.data.pictures.captions import Beside
from meshwright.data.pictures.picture import Listing, Picture, is_picture
from meshwright.data.pictures.shards import read_parquet, read_tar
from meshwright.data.pictures.tables import Columns, read_table
from meshwright.data.sources import format_of, matching, walk
from meshwright.data.splits import Tree, drop_unsplit, grouped, split_of
from meshwright.errors import InputError

_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MAX_SHARDS = 100_000
_KNOWN = (
    "Give a folder for each class, a CSV of paths and labels, Parquet or WebDataset files, "
    "MNIST's files, or the binary version of CIFAR (its Python version is pickled, and could run code)."
)
Reader = Callable[[Path, Columns], Listing]


def _container(path: Path) -> Reader | None:
    if IDX_PICTURES.search(path.name):
        return lambda file, _: read_idx(file)
    if path.suffix.lower() == ".bin" and split_of(path.name):
        return lambda file, _: read_cifar(file)
    return read_parquet if format_of(path) == "parquet" else read_tar if _TAR.search(path.name) else None


def _table(path: Path) -> Reader | None:
    return read_table if format_of(path) in ("csv", "tsv", "jsonl") else None


class PictureSource:
    """A file, a pattern, a folder or a hub data set. Only the last two have splits; the others are `all`."""

    def __init__(self, name: str, columns: Columns) -> None:
        self.name, self._columns, path = name, columns, locate(name)
        self.reference, self._hub = str(path), None
        self._files: dict[str | None, list[Path]] = {}
        self._tree: Tree | None = None  # If folders name the classes.
        self._caption_of = Beside() if isinstance(columns, CaptionColumns) else None
        self._loose: list[Path] = []  # A folder's pictures, which its tables should caption.
        if is_url(name):
            self._files = self._in_bucket(path)
        elif path.is_dir():
            self._open_folder(path)
        elif named := [path] if path.is_file() else _expanded(path):
            self._files = {None: named}
        else:
            self.reference, self._hub = name, hub_id(name)
            if (
                not self._hub
                or "/" not in self._hub.repository
                or _container(path)
                or format_of(path)
                or is_picture(name)
            ):
                raise InputError(
                    f"There is no file or folder {name}.", "Check the path. A hub data set is named owner/name."
                )

    def _in_bucket(self, path: Path) -> dict[str | None, list[Path]]:
        shards = [each for each in objects_at(path) if _container(each) in (read_parquet, read_tar)]
        if not shards:
            raise InputError(f"There are no Parquet or tar files at {path}.", "Copy other kinds to this machine first.")
        keys = [split_of(str(each).removeprefix(str(path))) if "*" not in self.name else None for each in shards]
        return grouped([mirror([each]) / each.name for each in shards], keys)

    def _open_folder(self, root: Path) -> None:
        files = list(walk(root, follow_links=True))
        tree = Tree(root, [each for each in files if is_picture(each.name)])
        by_folder = tree.has_classes
        if self._caption_of:
            self._loose = [each for some in tree.splits.values() for each in some]
            by_folder = any(map(self._caption_of, self._loose))
        for reader in () if by_folder else (_container, _table):
            if found := list(filter(reader, files)):
                self._files = grouped(found, [split_of(each.relative_to(root).as_posix()) for each in found])
                break
        else:
            self._tree, self._files = tree, tree.splits
        if not self._files:
            raise InputError(f"{self.name} holds no pictures.", _KNOWN)
        drop_unsplit(self._files, self.name)

    def _files_of(self, split: str) -> list[Path]:
        if self._hub is None:
            return [file for key, files in self._files.items() if split in (key, "all") for file in files]
        files = download_split(self._hub, "train" if split == "all" else split)
        return list(filter(_container, files))

    def first_of(self, *splits: str) -> tuple[str, Listing] | None:
        """The first of these splits that there is. `unsplit` is data that names none."""
        for split in splits:
            if files := self._files.get(None, []) if split == "unsplit" else self._files_of(split):
                listing = merged([self._read(file) for file in files], self.name)
                return split, listing._replace(pictures=listing.pictures + self._unlisted(files, listing))
        return None

    def _unlisted(self, files: Sequence[Path], listing: Listing) -> list[Picture]:
        """The pictures that lack a caption, as the only table above them leaves them out."""
        others = (
            {each.parent for some in self._files.values() for each in some if each not in files}
            if self._tree is None
            else set()
        )
        folders = {each.parent for each in files if _table(each)} - others
        listed = {os.path.normpath(each.file) for each in listing.pictures if each.file} if folders else set()
        return [
            Picture(str(each), None, each)
            for each in (self._loose if folders else ())
            if os.path.normpath(each) not in listed
            and next((one for one in each.parents if one in folders or one in others), None) in folders
        ]

    def _read(self, file: Path) -> Listing:
        if is_picture(file.name) and self._caption_of:
            return Listing([Picture(str(file), self._caption_of(file), file)])
        if is_picture(file.name):
            return Listing([Picture(str(file), self._tree.class_of(file) if self._tree else None, file)])
        reader = _container(file) or _table(file)
        if reader is None and file.suffix.lower() != ".bin":
            raise InputError(f"{file} is not a kind of file that holds pictures.", _KNOWN)
        return reader(file, self._columns) if reader else read_cifar(file)


def _expanded(pattern: Path) -> list[Path]:
    """With `*`, or with WebDataset's `{000..009}`."""
    span = _RANGE.search(str(pattern))
    if span is None:
        return list(matching(pattern))
    numbers = range(int(span[1]), int(span[2]) + 1)[: _MAX_SHARDS + 1]
    if len(numbers) > _MAX_SHARDS:
        raise InputError(f"{pattern} names more than the limit of {_MAX_SHARDS:,} files.", "Name their folder.")
    files = [Path(str(pattern).replace(span[0], str(each).zfill(len(span[1])))) for each in numbers]
    if missing := [each for each in files if not each.is_file()]:
        raise InputError(f"There is no file {missing[0]}.", "Fetch it, or shorten the range.")
    return files


def merged(listings: Sequence[Listing], name: str) -> Listing:
    orders = {tuple(each.class_names) for each in listings if each.class_names}
    pictures = [picture for each in listings for picture in each.pictures]
    if not pictures:
        raise InputError(f"{name} holds no pictures.", _KNOWN)
    return Listing(pictures, list(orders.pop()) if len(orders) == 1 else None)
