"""The cache folder, which holds what can be made again, and its limit."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs

from meshwright.errors import InputError
from meshwright.io.files import scratch_folder

_DEFAULT_GIB = 20
_KEY = "[0-9a-f]{32}"
# What may be deleted: for each folder, the names that we give its entries.
_EVICTED = {
    **dict.fromkeys(("tokens", "records", "pictures", "buckets", "frames", "embeddings", "recordings"), _KEY),
    "programs": _KEY,
    "given": _KEY,
    "tokenizers": _KEY,
    "kernels": rf"{_KEY}\.(so|sum|log)",
    "compiled": r".+-[0-9a-f]{64}-cache",
}


def cache_root() -> Path:
    return Path(os.environ.get("MESHWRIGHT_CACHE") or platformdirs.user_cache_dir("meshwright"))


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except NotADirectoryError as error:
        raise InputError(f"The cache {cache_root()} is a file.", "Set MESHWRIGHT_CACHE to a folder.") from error
    return folder


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def cached_folder(
    kind: str, key: str, build: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.exists
) -> Path:
    """The folder that `build` fills for this key. One that is damaged is built again."""
    folder = cache_folder(kind) / key[:32]
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            trim()
            with scratch_folder(folder.parent, folder.name) as staging:
                build(staging)
                shutil.rmtree(folder, ignore_errors=True)
                staging.rename(folder)
        mark_used(folder)
    return folder


def mark_used(entry: Path) -> None:
    """The entry stays while this process lives, and after that it is among the last to go."""
    with contextlib.suppress(OSError):  # The cache may be another user's, or read-only.
        _presence(cache_folder("users"))
        os.utime(entry)


@functools.cache
def _presence(folder: Path) -> filelock.BaseFileLock:
    """A lock that is held until the process ends. Its name says since when, less what file times may lag."""
    lock = filelock.FileLock(folder / f"{int(time.time()) - 2}-{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def _oldest_user_s() -> float:
    starts = [float("inf")]
    for file in cache_root().glob("users/*"):
        if match := re.fullmatch(rf"(\d+)-{_KEY}\.lock", file.name):
            try:
                with filelock.FileLock(file, blocking=False):
                    file.unlink(missing_ok=True)
            except OSError:  # It is held, or another user's.
                starts.append(int(match[1]))
    return min(starts)


class _CacheEntry(NamedTuple):
    used_s: float
    num_bytes: int
    path: Path


def cache_limit_bytes() -> float:
    text = os.environ.get("MESHWRIGHT_CACHE_GIB") or str(_DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"MESHWRIGHT_CACHE_GIB is {text!r}.", "Set it to a number, such as 20, or to inf for no limit.")


def trim() -> None:
    """Deletes the entries that were used longest ago, until the rest are within the limit or may be in use."""
    limit = cache_limit_bytes()
    entries = []
    for kind, pattern in _EVICTED.items():
        for path in cache_root().glob(f"{kind}/*"):
            with contextlib.suppress(OSError):
                if re.fullmatch(pattern, path.name) and not path.is_symlink():
                    size = sum(each.lstat().st_size for each in (path, *path.rglob("*")))
                    entries.append(_CacheEntry(path.stat().st_mtime, size, path))
    excess = sum(entry.num_bytes for entry in entries) - limit
    in_use_since = _oldest_user_s()
    for entry in sorted(entries):
        if excess <= 0 or entry.used_s >= in_use_since:
            break
        with contextlib.suppress(OSError):  # Another process has taken it up, or it is not ours to delete.
            _evict(entry)
            excess -= entry.num_bytes


def _evict(entry: _CacheEntry) -> None:
    if not entry.path.is_dir():
        entry.path.unlink()
        return
    with filelock.FileLock(entry.path.with_suffix(".lock"), blocking=False):
        if entry.path.stat().st_mtime == entry.used_s:
            with scratch_folder(entry.path.parent, entry.path.name) as scratch:  # So that no half of it is ever seen.
                entry.path.rename(scratch / "evicted")
