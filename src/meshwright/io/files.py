"""Where Meshwright keeps files, and how it writes them so that a crash leaves no half of one."""

import collections
import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import platformdirs

from meshwright.errors import InputError

_SCRATCH_MARK = "meshwright-scratch"


def cache_folder(name: str) -> Path:
    """A folder of things that can be made again. `MESHWRIGHT_CACHE` moves all of them."""
    folder = Path(os.environ.get("MESHWRIGHT_CACHE") or platformdirs.user_cache_dir("meshwright")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def cached_folder(
    kind: str, key: str, build: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.exists
) -> Path:
    """The folder that `build` fills for this key. One that is damaged is built again."""
    folder = cache_folder(kind) / key[:32]
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            with scratch_folder(folder.parent, folder.name) as staging:
                build(staging)
                shutil.rmtree(folder, ignore_errors=True)
                staging.rename(folder)
    return folder
