"""Reads small files, and writes files so that a crash leaves no half of one."""

import collections
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from meshwright.errors import InputError

_SCRATCH_MARK = "meshwright-scratch"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from error


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Of a key that is repeated, the parser would keep the last value alone."""
    values = dict(pairs)
    if len(values) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]!r} comes more than once.")
    return values


def read_json(path: Path) -> dict[str, Any]:
    fix = "Repair the file, or fetch it again."
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).", fix) from error
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object.", fix)
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_cached_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, so that the caller makes it again."""
    try:
        return read_json(path)
    except InputError:
        return {}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only if the block ends well."""
    partial = path.with_name(f".{path.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file's name may hold bytes that are not UTF-8.


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yields an empty folder, hidden in `parent`. If this process is killed, a later one deletes the folder."""
    sweep_scratch(parent)
    scratch = parent / f".{name[:64]}.partial-{uuid.uuid4().hex[:8]}"
    (scratch / "files").mkdir(parents=True)
    try:
        with filelock.FileLock(scratch / "lock"):
            (scratch / _SCRATCH_MARK).touch()
            yield scratch / "files"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sweep_scratch(parent: Path) -> None:
    """Deletes the scratch folders whose process is gone. The mark shows that they are ours."""
    for mark in list(parent.glob(f".*.partial-*/{_SCRATCH_MARK}")):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            with filelock.FileLock(mark.with_name("lock"), blocking=False):
                pass
            shutil.rmtree(mark.parent)
