"""Keeps a copy of a bucket's folder in the cache, for files that are read at random. Only changes are fetched again."""

import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import delete_files, locate, open_binary, reaching, version_in
from meshwright.io.cache import cache_key, cache_limit_bytes, cached_folder
from meshwright.io.files import read_cached_json, write_json
from meshwright.io.terminal import counted, memory_size, progress, warn

FORMAT_VERSION = 1
_AT_ONCE = 16
_origins: dict[str, str] = {}  # The bucket's folder that each copy of this process is of.


def origin_of(name: str | Path) -> str:
    """A copied file's name in its bucket. Any other name stays as it is."""
    name = str(name)
    return next((url + name.removeprefix(copy) for copy, url in _origins.items() if name.startswith(copy)), name)


def local_copy(
    path: Any, is_wanted: Callable[[Path], bool], is_table: Callable[[Path], bool], account: Account
) -> Path:
    """The copy of a folder, a pattern or a file.

    A file comes with those of the same stem, such as its subtitles. A table comes with its whole folder.
    """
    with reaching(path):
        is_part = "*" in path.path or path.is_file()
        root: Any = locate(str(path).partition("*")[0].rpartition("/")[0]) if is_part else path
        is_shallow = is_part and "*" not in path.path and not is_table(Path(path.name))
        prefix = root.path.rstrip("/") + "/"
        listing = root.fs.find(root.path, maxdepth=1 if is_shallow else None, detail=True)
        found = {name.removeprefix(prefix): facts for name, facts in listing.items()}
    part = str(path).removeprefix(str(root).rstrip("/")).lstrip("/")
    objects = {name: facts for name, facts in found.items() if not name.endswith("/")}
    chosen = [name for name in objects if not is_part or name == part or fnmatchcase(name, part)]
    if is_part and not any(is_table(Path(name)) for name in chosen):
        stems = set(map(_stem, chosen))
        chosen = [name for name in objects if _stem(name) in stems]
    else:
        chosen = list(objects)
    wanted = {name: objects[name] for name in chosen if is_wanted(Path(name)) and _is_plain(name)}
    account.skip("file", "of other types", *(name for name in chosen if name not in wanted))
    if not wanted:
        raise InputError(f"There is no file to read at {path}.", "Check the name, and the files' types.")

    num_bytes = sum(int(facts["size"]) for facts in wanted.values())
    if num_bytes > cache_limit_bytes():
        warn(
            f"{path} holds {memory_size(num_bytes)}, which is over the cache's limit, so each command fetches it "
            "again. Raise MESHWRIGHT_CACHE_GIB, or mount the bucket and name that folder."
        )
    folder = cached_folder("buckets", cache_key(FORMAT_VERSION, str(root)), lambda _: None)
    with filelock.FileLock(folder / "lock"):
        _update(folder, root, wanted, objects, is_shallow)
    _origins[f"{folder}/files/"] = f"{str(root).rstrip('/')}/"
    return folder / "files" / part


def _stem(name: str) -> tuple[str, str]:
    folder, _, last = name.rpartition("/")
    return folder, last.partition(".")[0]


def _is_plain(name: str) -> bool:
    """An object's name may be anything, and its copy must stay inside the folder."""
    return not {"", ".", ".."}.intersection(name.split("/")) and "\0" not in name


def _update(folder: Path, root: Path, wanted: Mapping[str, Any], objects: Mapping[str, Any], is_shallow: bool) -> None:
    """With `is_shallow`, nothing is known of the subfolders, and their copies stay."""

    def is_current(name: str) -> bool:
        if is_shallow and "/" in name:
            return name in held
        return name in objects and held.get(name) == version_in(objects[name])

    files = folder / "files"
    record = folder / "versions.json"
    held = read_cached_json(record).get("files", {})
    present = {
        (PurePosixPath(inner) / name).relative_to(files).as_posix()
        for inner, _, names in os.walk(files)
        for name in names
    }
    held = {name: held[name] for name in present if is_current(name)}
    delete_files(files, present.difference(held))
    missing = [name for name in wanted if name not in held]
    num_bytes = sum(int(wanted[name]["size"]) for name in missing)
    if num_bytes > shutil.disk_usage(folder).free:
        raise InputError(
            f"{root} is copied before it is read, and its {memory_size(num_bytes)} do not fit on the cache's disk.",
            "Set MESHWRIGHT_CACHE to a larger disk, or mount the bucket and name that folder.",
        )

    def fetch(name: str) -> str:
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        with reaching(root / name), open_binary(root / name) as source, (files / name).open("wb") as target:
            shutil.copyfileobj(source, target)
        return name

    pool = ThreadPoolExecutor(_AT_ONCE, "meshwright-fetch")
    try:
        with progress("Fetching", len(missing)) as update:
            for done, name in enumerate(pool.map(fetch, missing), 1):
                held[name] = version_in(wanted[name])
                update(done, f"{root}: {done:,} of {counted(len(missing), 'file')}")
    finally:
        pool.shutdown(cancel_futures=True)
        write_json(record, {"format_version": FORMAT_VERSION, "files": held})
