"""Turns what the user named (a file, a folder, a pattern or a hub data set) into files, and opens them."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from xopen import xopen

from meshwright.buckets import is_url, locate, mirror, objects_at, reaching
from meshwright.data.hub import download_split, hub_id
from meshwright.data.tfrecords import read_index
from meshwright.errors import InputError
from meshwright.terminal import counted, warn

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_KNOWN = "Meshwright reads .txt, .md, .jsonl, .json, .csv, .tsv, .parquet and .tfrecords files"


@dataclass(frozen=True)
class Source:
    name: str  # As the user wrote it.
    reference: str  # Good from any working directory.
    files: tuple[Path, ...]


def format_of(path: Path) -> str | None:
    if re.search(r"\.tfrecords?(?!\w)(?!.*\.index$)", path.name, re.IGNORECASE):  # Such as a.tfrecord-00001-of-00008.
        return "tfrecords"
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(plain.suffix.lower())


def find_source(name: str) -> Source:
    path = locate(name)
    is_index = path.suffix.lower() == ".index"
    if is_url(name) and not (is_index or (format_of(path) == "tfrecords" and "*" not in name)):
        return Source(name, str(path), _in_bucket(name, path))
    if is_index or is_url(name):
        files = find_records(name)
        if others := [each for each in files if format_of(each) != "tfrecords"]:
            raise InputError(f"{name} lists {others[0]}, which is not named .tfrecords.", "Rename it.")
        return Source(name, str(path), files)
    if path.is_file():
        return Source(name, str(path), (path,))
    if path.is_dir():
        return Source(name, str(path), _readable(name, list(walk(path))))
    if path.exists():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once.", "Save it to a file first.")
    if matches := matching(path):
        return Source(name, str(path), matches)
    dataset = hub_id(name)
    if dataset is None or "/" not in dataset.repository or format_of(path):
        raise InputError(f"There is no file or folder {name}.", "Check the path. A hub data set is named owner/name.")
    return Source(name, name, _readable(name, download_split(dataset, "train")))


def matching(pattern: Path) -> tuple[Path, ...]:
    return tuple(filter(Path.is_file, sorted(Path(pattern.anchor).glob(str(pattern.relative_to(pattern.anchor))))))


def _in_bucket(name: str, path: Path) -> tuple[Path, ...]:
    """TFRecords are read in place. Other files are fetched, as tokenising reads all of them more than once."""
    found = objects_at(path)
    if not found:
        raise InputError(f"There is nothing at {name}.", "Check the address.")
    if found != [path] and "*" not in name:
        found = list(_readable(name, [each for each in found if not each.name.startswith(".")]))
    return tuple(each if format_of(each) == "tfrecords" else mirror([each]) / each.name for each in found)


def find_records(name: str) -> tuple[Path, ...]:
    """A TFRecord file, or those that an index lists."""
    path = locate(name)
    with reaching(path):
        if not path.is_file():
            raise InputError(f"There is no file {name}.", "Name a .tfrecords file, or an index that lists one a line.")
        return (path,) if format_of(path) == "tfrecords" else tuple(read_index(path))


def walk(root: Path, follow_links: bool = False) -> Iterator[Path]:
    for folder, children, names in os.walk(root, followlinks=follow_links):
        above = (Path(folder).resolve(), *Path(folder).resolve().parents)
        # Runs and models often lie beside the data, and their JSON files are not examples.
        children[:] = sorted(
            child
            for child in children
            if not child.startswith((".", "__MACOSX"))
            and not Path(folder, child, "config.json").exists()
            and Path(folder, child).resolve() not in above
        )
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _readable(name: str, files: list[Path]) -> tuple[Path, ...]:
    # Token files often lie beside the text that they were made from.
    known = tuple(each for each in files if format_of(each) not in (None, "tfrecords")) or tuple(
        filter(format_of, files)
    )
    others = sorted(set(files) - set(known))
    if not known:
        raise InputError(
            f"{name} holds no data files.",
            f"{_KNOWN}. To read others as text, name them with a pattern: 'code/**/*.py'",
        )
    if others:
        warn(f"{name}: skipped {counted(len(others), 'file')} of other types, such as {others[0].name}.")
    return known


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, so that `check_text` can name their line."""
    try:
        with xopen(path, "rt", encoding="utf-8-sig", errors="surrogateescape", threads=0) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"Cannot read {path}: {error}.", "Check that the file is whole, and yours to read.") from error


def check_text(text: str, path: Path, first_line: int) -> str:
    try:
        text.encode()
        position = text.find("\0")
    except UnicodeEncodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise InputError(f"{path}, line {line}: not UTF-8 text, or a NUL byte.", f"Save it as UTF-8. {_KNOWN}.")
    return text
