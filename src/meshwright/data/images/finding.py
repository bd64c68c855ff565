"""Turns what the user named into a list of images, from the split that is wanted."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import NoColumn, TableRules
from meshwright.data.folders import close_files, shown
from meshwright.data.hub_datasets import HubDataset
from meshwright.data.images.arrays import IDX_IMAGES, companions, read_cifar, read_idx
from meshwright.data.images.captions import Beside
from meshwright.data.images.shards import read_parquet, read_tar
from meshwright.data.images.stored_image import Listing, StoredImage, is_image
from meshwright.data.images.tables import Columns, read_table
from meshwright.data.media_folders import MediaFolder, SplitSource, by_split, close_splits, is_about_labels, is_table
from meshwright.data.splits import first_split, grouped, mentioned_split, splits_of
from meshwright.data.text.sources import dataset_named, matching
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.bucket_copies import local_copy, origin_of
from meshwright.io.buckets import is_url, locate, mirror, objects_at
from meshwright.io.file_types import format_of
from meshwright.io.hub import HubId

_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MAX_SHARDS = 100_000
_KNOWN = (
    "Give a folder for each class, a CSV of paths and labels, Parquet or WebDataset files, "
    "MNIST's files, or the binary version of CIFAR (its Python version is pickled, and could run code)."
)
Reader = Callable[[Path, Columns, TableRules, Account], Listing]


class ImageSource(SplitSource[Listing], Protocol):
    def notes(self) -> list[str]:
        """On all that was guessed, or not used."""


def container(path: Path) -> Reader | None:
    """The reader of a file that holds many images."""
    if IDX_IMAGES.search(path.name):
        return lambda file, *_: read_idx(file)
    if path.suffix.lower() == ".bin" and mentioned_split(path.name):
        return lambda file, *_: read_cifar(file)
    return read_parquet if format_of(path) == "parquet" else read_tar if _TAR.search(path.name) else None


def is_shard(path: Path) -> bool:
    return container(path) in (read_parquet, read_tar)


def _is_read(path: Path) -> bool:
    """Whether a folder's file is of a kind that could be used."""
    return is_image(path.name) or _needs_its_folder(path) or path.suffix.lower() == ".txt"


def _needs_its_folder(path: Path) -> bool:
    """A table names other files, and MNIST's and CIFAR's have their labels or their classes' names in another."""
    return is_table(path) or path.suffix.lower() in (".json", ".bin") or "ubyte" in path.name


def named_files(path: Path) -> list[Path]:
    """A file, or those that a pattern stands for."""
    return [path] if path.is_file() else _expanded(path)


def image_dataset_named(name: str) -> HubId:
    if container(Path(name)) or is_image(name):
        raise InputError(f"There is no file {name}.", "Check the path.")
    return dataset_named(name)


def read_file(file: Path, columns: Columns, rules: TableRules, account: Account) -> Listing:
    """A table or a container."""
    if reader := container(file):
        return reader(file, columns, rules, account)
    if is_table(file) or format_of(file) == "json":
        return Listing(read_table(file, columns, rules, account))
    if file.suffix.lower() != ".bin":
        raise InputError(f"{file} is not a kind of file that holds images.", _KNOWN)
    return read_cifar(file)


class ImageFinder:
    """A file, a pattern or a folder, here or in a bucket; or a hub data set."""

    def __init__(self, name: str, columns: Columns, rules: TableRules, labels: str | None, needs_labels: bool) -> None:
        """`labels` is the setting. Without `needs_labels`, a folder is all its images."""
        self.name = name
        self._columns = columns
        path = locate(name)
        self.reference = str(path)
        self._choice = rules.splits if needs_labels else False
        self._account = Account()
        self._rules = rules
        self._caption_of = Beside() if isinstance(columns, CaptionColumns) else None
        self._folder: MediaFolder[StoredImage] | None = None
        self._hub: HubDataset | None = None
        self._listings: dict[str | None, Listing] = {}
        self._unread: dict[str | None, list[Path]] = {}  # Containers, which are read only if their split is wanted.
        self._used: set[str | None] = set()
        objects = objects_at(path) if is_url(name) else []
        if is_url(name) and not any(map(is_shard, objects)):
            path = local_copy(path, _is_read, _needs_its_folder, self._account)
        if is_url(path):
            self._open_shards(path, objects)
        elif path.is_dir():
            self._open_folder(path, labels, needs_labels)
        elif files := named_files(path):
            self._add(merged([self._read(file) for file in files], name))
        else:
            self.reference = name
            self._hub = HubDataset(image_dataset_named(name), lambda file: container(file) is not None)

    def _add(self, listing: Listing) -> None:
        for split, images in by_split(listing.images, self._choice).items():
            if is_url(self.name):
                images = [image._replace(name=origin_of(image.name)) for image in images]
            self._listings[split] = listing._replace(images=images)

    def _add_containers(self, files: Sequence[Path], root: Path) -> None:
        self._unread = grouped(files, splits_of([shown(each, root) for each in files], self._choice))
        if list(self._unread) == [None]:  # Their rows or folders may name splits.
            self._add(merged([self._read(file) for file in self._unread.pop(None)], self.name))

    def _open_shards(self, path: Path, files: Sequence[Path]) -> None:
        shards = list(filter(is_shard, files))
        close_files(self._account, path, files, set(shards), "of other types")
        if "*" in self.name or files == [path]:
            self._add(merged([self._read(file) for file in shards], self.name))
        else:
            self._add_containers(shards, path)

    def _open_folder(self, root: Path, labels: str | None, needs_labels: bool) -> None:
        folder = self._folder = MediaFolder(root, is_image, self._choice, self._caption_of is None, self._account)
        containers = list(filter(container, folder.files))
        images = [self._in_folder(folder, file) for file in folder.media]
        if images and not needs_labels and all(map(is_shard, containers)):
            self._add(Listing(images))
            return
        rows = []
        if labels != "folders":
            rows = self._from_tables(folder, images, labels == "table", needs_labels, bool(containers))
        is_labelled = any(each.label for each in images) if self._caption_of else folder.tree.has_classes
        if containers and not (rows or is_labelled):
            self._add_containers(containers, root)
            folder.use(each for file in containers for each in (file, *companions(file)))
        elif rows or images:
            if not (rows or self._caption_of):
                folder.note_classes()
            self._add(Listing(rows or images))
            folder.use(map(self._caption_of.file_of, folder.media) if self._caption_of and not rows else ())
        else:
            raise InputError(" ".join([f"{self.name} holds no images.", *self.notes()]), _KNOWN)

    def _in_folder(self, folder: MediaFolder[StoredImage], file: Path) -> StoredImage:
        label = self._caption_of(file) if self._caption_of else folder.tree.class_of(file)
        return StoredImage(str(file), label, file, split=folder.tree.split_of(file))

    def _from_tables(
        self,
        folder: MediaFolder[StoredImage],
        images: Sequence[StoredImage],
        insist: bool,
        needs_labels: bool,
        has_containers: bool,
    ) -> list[StoredImage]:
        """The images as the folder's tables give them, or none if the folder says it better itself."""
        rows, account, tables = folder.read_tables(
            lambda table, account: read_table(table, self._columns, self._rules, account, needs_labels),
            has_containers,
        )
        if not rows:
            self._check_unlabelled(folder)
        if insist and not rows:
            raise InputError(f"{self.name} holds no table of images and labels.", "Leave data.labels out.")
        if self._caption_of:
            wins = len(rows) > sum(each.label is not None for each in images)
        else:
            wins = bool(rows) and (insist or not folder.tree.has_classes or folder.table_wins(rows, tables))
        if not wins:
            return []
        folder.use(tables)
        self._account.merge(account)
        return rows + [
            StoredImage(str(file), None, file, split=folder.tree.split_of(file)) for file in folder.unlisted(rows)
        ]

    def _check_unlabelled(self, folder: MediaFolder[StoredImage]) -> None:
        """A table of labels that lists these images is meant to be used, though its label column was not found."""
        for table, error in folder.without_columns.items():
            with contextlib.suppress(NoColumn):
                rows = read_table(table, self._columns, self._rules, Account()) if is_about_labels(table) else []
                if not self._caption_of and any(map(folder.own_file, rows)):
                    raise InputError(error.problem, f"{error.fix}, or go by the folders: data.labels=folders")

    def _read(self, file: Path) -> Listing:
        if is_image(file.name):
            return Listing([StoredImage(str(file), self._caption_of(file) if self._caption_of else None, file)])
        file = mirror([file]) / file.name if is_url(file) else file
        return read_file(file, self._columns, self._rules, self._account)

    def _keys(self, split: str) -> list[str | None]:
        if self._hub:
            return list(filter(None, [self._hub.find(split)]))
        return first_split([*self._listings, *self._unread], [split])

    def _listing(self, key: str | None) -> Listing:
        if key not in self._listings:
            files = self._hub.download(str(key))[1] if self._hub else self._unread.pop(key)
            self._listings[key] = merged([self._read(file) for file in filter(container, files)], self.name)
        return self._listings[key]

    def first_of(self, *splits: str) -> tuple[str, Listing] | None:
        for split in splits:
            if keys := self._keys(split):
                return split, merged([self._listing(key) for key in keys], self.name)
        if self._hub and "unsplit" in splits:
            raise self._hub.no_split(splits[0])
        return None

    def use(self, split: str) -> None:
        self._used.update(self._keys(split))

    def notes(self) -> list[str]:
        account = Account()
        account.merge(self._account)
        if self._hub:
            account.skip("split", "", *(each for each in self._hub.splits if each not in self._used))
            return account.notes(self.name)
        root = Path(self.reference)
        left = {key: each.images for key, each in self._listings.items() if key not in self._used}
        close_splits(
            {key: [shown(Path(one.name), root) for one in each] for key, each in left.items()}, "image", account
        )
        close_splits({key: [each.name for each in files] for key, files in self._unread.items()}, "file", account)
        if self._folder:
            self._folder.use(image.file for each in self._listings.values() for image in each.images)
            account.merge(self._folder.close())
        return account.notes(self.name)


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
    images = [image for each in listings for image in each.images]
    if not images:
        raise InputError(f"{name} holds no images.", _KNOWN)
    return Listing(images, list(orders.pop()) if len(orders) == 1 else None)
