"""Files that hold many encoded pictures: Parquet as on the Hugging Face hub, and WebDataset's tar shards.

Training reads pictures in any order. A plain tar allows that; the others are copied once into the cache.
"""

import hashlib
import json
import posixpath
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import filelock
from xopen import xopen

from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import Locator
from meshwright.data.pictures.picture import MAX_BYTES, Listing, Picture, is_picture
from meshwright.data.pictures.tables import Columns, choose_columns, text_in
from meshwright.errors import InputError, first_line
from meshwright.files import cache_folder, read_json, staged_folder, write_json

FORMAT_VERSION = 1
_MAX_NOTE_BYTES = 2**20  # Of a label, or of a sample's JSON.
# A name, a label, a file unless it is the copy, and a start and a size unless it is a whole file.
_Entry = tuple[str, str | None, str | None, int, int | None]
_Index = tuple[list[_Entry], list[str] | None]


def _cached(path: Path, columns: Columns, unpack: Callable[[Path, Columns, IO[bytes]], _Index]) -> Listing:
    stat = path.stat()
    key = json.dumps([FORMAT_VERSION, str(path), stat.st_size, stat.st_mtime_ns, columns.model_dump()])
    folder = cache_folder("pictures") / hashlib.sha256(key.encode()).hexdigest()[:32]
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "index.json").exists():
            with staged_folder(folder) as staging, (staging / "pictures").open("wb") as copy:
                entries, names = unpack(path, columns, copy)
                write_json(
                    staging / "index.json", {"format_version": FORMAT_VERSION, "entries": entries, "names": names}
                )
    index, files = read_json(folder / "index.json"), {None: folder / "pictures", str(path): path}
    pictures = [
        Picture(name, label, files.get(file) or Path(file), start, size)
        for name, label, file, start, size in index["entries"]
    ]
    return Listing(pictures, index["names"])


def read_parquet(path: Path, columns: Columns) -> Listing:
    return _cached(path, columns, _unpack_parquet)


def read_tar(path: Path, columns: Columns) -> Listing:
    return _cached(path, columns, _unpack_tar)


def _unpack_parquet(path: Path, columns: Columns, copy: IO[bytes]) -> _Index:
    import pyarrow
    import pyarrow.parquet

    entries: list[_Entry] = []
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            image, label = choose_columns(file.schema_arrow.names, columns, path)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            names = described.get("info", {}).get("features", {}).get(label, {}).get("names")
            batches = file.iter_batches(64, columns=list(filter(None, (image, label))))
            locate = Locator(path, is_picture)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                place, value, stored = f"{path}, row {number}", row.get(label), row[image]
                if names and isinstance(value, int):  # The hub writes -1 for a label that it withholds.
                    value = names[value] if 0 <= value < len(names) else None
                if isinstance(stored, dict):
                    stored = stored.get("bytes") or stored.get("path")
                if isinstance(stored, str):
                    entries.append((place, text_in(value, columns, place), str(locate(stored, place)), 0, None))
                else:
                    start = copy.tell()
                    size = copy.write(stored if isinstance(stored, bytes) else b"")
                    entries.append((place, text_in(value, columns, place), None, start, size))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).", "Fetch or write it again.") from error
    return entries, names


def _unpack_tar(path: Path, columns: Columns, copy: IO[bytes]) -> _Index:
    """Members that share a name up to its first dot are one sample. Its `.cls`, `.txt`, `.json` or folder labels it."""
    plain, captioned = path.suffix.lower() == ".tar", isinstance(columns, CaptionColumns)
    suffix, keys = ("txt", ("caption", "text", "prompt")) if captioned else ("cls", ("label",))
    found: list[tuple[str, int, int]] = []
    labels: dict[str, Any] = {}
    try:
        with xopen(path, "rb", threads=0) as file, tarfile.open(fileobj=file, mode="r:" if plain else "r|") as archive:
            for member in archive:
                name = member.name.lower()
                if not member.isfile() or posixpath.basename(name).startswith("."):
                    continue
                content: Any = archive.extractfile(member)
                if is_picture(name) and (plain or member.size > MAX_BYTES):
                    found.append((member.name, member.offset_data, member.size))
                elif is_picture(name):
                    found.append((member.name, copy.tell(), copy.write(content.read())))
                elif name.endswith(f".{columns.label or suffix}".lower()):
                    labels[_sample(member.name)] = content.read(_MAX_NOTE_BYTES).decode("utf-8-sig")
                elif name.endswith(".json") and isinstance(note := json.loads(content.read(_MAX_NOTE_BYTES)), dict):
                    given = (note[key] for key in ([columns.label] if columns.label else keys) if key in note)
                    labels.setdefault(_sample(member.name), next(given, None))
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"Cannot read {path} as a tar file: {first_line(error)}.", "Fetch it again.") from error
    if not found:
        raise InputError(f"{path} holds no picture files.", "If it is CIFAR's binary version, unpack it first.")
    entries: list[_Entry] = []
    for name, start, size in found:
        label = (
            labels.get(_sample(name)) if labels or captioned else posixpath.basename(posixpath.dirname(name)).strip(".")
        )
        entries.append(
            (f"{path}, {name}", text_in(label, columns, f"{path}, {name}"), str(path) if plain else None, start, size)
        )
    return entries, None


def _sample(name: str) -> str:
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])
