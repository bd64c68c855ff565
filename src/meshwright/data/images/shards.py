"""Files that hold many encoded images: Parquet as on the Hugging Face hub, and WebDataset's tar shards.

Training reads images in any order. A plain tar allows that; the others are copied once into the cache.
"""

import json
import posixpath
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from xopen import xopen

from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import Locator, TableRules
from meshwright.data.images.stored_image import MAX_BYTES, Listing, StoredImage, is_image
from meshwright.data.images.tables import Columns, choose_columns, text_in
from meshwright.data.splits import marked_split
from meshwright.data.tables.records import UNREAD
from meshwright.errors import InputError, first_line
from meshwright.io.account import Account
from meshwright.io.cache import cache_key, cached_folder
from meshwright.io.files import read_cached_json, read_json, write_json

_MAX_NOTE_BYTES = 2**20  # Of a label, or of a sample's JSON.


class _ShardMember(NamedTuple):
    name: str
    label: str | None
    file: str | None  # None is the copy in the cache.
    start: int
    size: int | None  # None is the whole file.
    split: str | None = None


_Index = tuple[list[_ShardMember], list[str] | None]
_Unpacker = Callable[[Path, Columns, TableRules, Account, IO[bytes]], _Index]


def _cached(path: Path, columns: Columns, rules: TableRules, account: Account, unpack: _Unpacker) -> Listing:
    """The cache's format version is that of the reading. Version 2 also stores splits, and the reader's account."""

    def build(folder: Path) -> None:
        own = Account()
        with (folder / "pictures").open("wb") as copy:
            entries, names = unpack(path, columns, rules, own, copy)
            index = {"entries": entries, "names": names, "account": own.to_json(), "size": copy.tell()}
        write_json(folder / "index.json", {"format_version": rules.version, **index})

    stat = path.stat()
    settings = [columns.model_dump()] if rules.splits is None else [columns.model_dump(), rules.splits]
    key = cache_key(rules.version, str(path), stat.st_size, stat.st_mtime_ns, *settings)
    folder = cached_folder("pictures", key, build, _is_whole)
    index = read_json(folder / "index.json")
    files = {None: folder / "pictures", str(path): path}
    account.merge(Account.from_json(index.get("account", {})))
    images = [
        StoredImage(name, label, files.get(file) or Path(str(file)), start, size, split=split)
        for name, label, file, start, size, split in (_ShardMember(*each) for each in index["entries"])
    ]
    return Listing(images, index["names"])


def _is_whole(folder: Path) -> bool:
    index = read_cached_json(folder / "index.json")
    copy = folder / "pictures"
    return bool(index) and copy.is_file() and index.get("size") in (None, copy.stat().st_size)


def read_parquet(path: Path, columns: Columns, rules: TableRules, account: Account) -> Listing:
    return _cached(path, columns, rules, account, _unpack_parquet)


def read_tar(path: Path, columns: Columns, rules: TableRules, account: Account) -> Listing:
    return _cached(path, columns, rules, account, _unpack_tar)


def _unpack_parquet(path: Path, columns: Columns, rules: TableRules, account: Account, copy: IO[bytes]) -> _Index:
    import pyarrow
    import pyarrow.parquet

    entries: list[_ShardMember] = []
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            image, label, split = choose_columns(file.schema_arrow.names, columns, path)
            unread = dict.fromkeys(file.schema_arrow.names, UNREAD)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            feature = described.get("info", {}).get("features", {}).get(label, {})
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # Of a list's items.
            names = feature.get("names")
            batches = file.iter_batches(64, columns=list(filter(None, (image, label, split))))
            locate = Locator(path, is_image, rules)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                place = f"{path}, row {number}"
                value = row.get(label)
                stored = row[image]
                if names:
                    value = [_named(each, names) for each in value] if isinstance(value, list) else _named(value, names)
                text = text_in(value, columns, place, rules, account)
                marked = marked_split(row.get(split))
                account.close_fields(unread, (image, label, split if marked else None), "row")
                if isinstance(stored, dict):
                    stored = stored.get("bytes") or stored.get("path")
                if isinstance(stored, str):
                    entries.append(_ShardMember(place, text, str(locate(stored, place)), 0, None, marked))
                else:
                    start = copy.tell()
                    size = copy.write(stored if isinstance(stored, bytes) else b"")
                    entries.append(_ShardMember(place, text, None, start, size, marked))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).", "Fetch or write it again.") from error
    return entries, names


def _named(label: Any, names: list[str]) -> Any:
    if not isinstance(label, int):
        return label
    return names[label] if 0 <= label < len(names) else None  # The hub writes -1 for a label that it withholds.


def _unpack_tar(path: Path, columns: Columns, rules: TableRules, account: Account, copy: IO[bytes]) -> _Index:
    """Members that share a name up to its first dot are one sample. Its `.cls`, `.txt`, `.json` or folder labels it."""
    plain = path.suffix.lower() == ".tar"
    captioned = isinstance(columns, CaptionColumns)
    suffix, keys = ("txt", ("caption", "text", "prompt")) if captioned else ("cls", ("label",))
    found: list[tuple[str, int, int]] = []
    labels: dict[str, Any] = {}
    try:
        with xopen(path, "rb", threads=0) as file, tarfile.open(fileobj=file, mode="r:" if plain else "r|") as archive:
            for member in archive:
                name = member.name.lower()
                if not member.isfile() or posixpath.basename(name).startswith("."):
                    account.tally("skipped", "member", "hidden, or linked", [member.name], not member.isdir())
                    continue
                content: Any = archive.extractfile(member)
                holds_image = is_image(name) and rules.sees(name)
                if holds_image and (plain or member.size > MAX_BYTES):
                    found.append((member.name, member.offset_data, member.size))
                elif holds_image:
                    found.append((member.name, copy.tell(), copy.write(content.read())))
                elif name.endswith(f".{columns.label or suffix}".lower()):
                    labels[_sample(member.name)] = content.read(_MAX_NOTE_BYTES).decode("utf-8-sig")
                elif name.endswith(".json") and isinstance(note := json.loads(content.read(_MAX_NOTE_BYTES)), dict):
                    key = next((key for key in ([columns.label] if columns.label else keys) if key in note), None)
                    labels.setdefault(_sample(member.name), note.get(key))
                    account.close_fields(note, [key], "sample")
                else:
                    account.skip("member", "of other types", member.name)
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"Cannot read {path} as a tar file: {first_line(error)}.", "Fetch it again.") from error
    if not found:
        raise InputError(f"{path} holds no image files.", "If it is CIFAR's binary version, unpack it first.")

    samples = {_sample(name) for name, _, _ in found}
    account.skip("member", "with no image", *(each for each in labels if each not in samples))
    by_folder = not captioned and samples.isdisjoint(labels)
    folders = rules.in_archive([name for name, _, _ in found], by_folder, account)
    entries: list[_ShardMember] = []
    for (name, start, size), (folder, split) in zip(found, folders, strict=True):
        text = text_in(folder if by_folder else labels.get(_sample(name)), columns, f"{path}, {name}", rules, account)
        entries.append(_ShardMember(f"{path}, {name}", text, str(path) if plain else None, start, size, split))
    return entries, None


def _sample(name: str) -> str:
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])
