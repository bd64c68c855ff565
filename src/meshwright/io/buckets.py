"""Paths that may lie in a Google Cloud Storage or S3 bucket."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from meshwright.errors import InputError, MeshwrightError, at_place, first_line, require_extra
from meshwright.io.cache import cache_key, cached_folder
from meshwright.io.outages import raise_if_unreachable

# The extra, its client, and how to sign in.
_SERVICES = {
    "gs": ("gcs", "gcsfs", "gcloud auth application-default login"),
    "s3": ("s3", "s3fs", "aws configure"),
}
_DOWNLOADS_AT_ONCE = 8


def _scheme(reference: str | Path) -> str:
    return str(reference).partition("://")[0]


def is_url(reference: str | Path) -> bool:
    return "://" in str(reference)


def locate(reference: str | Path) -> Path:
    """An absolute local path, or for `gs://` and `s3://` an object with the same methods."""
    if not is_url(reference):
        return Path(reference).expanduser().absolute()
    if _scheme(reference) not in _SERVICES:
        raise InputError(
            f"{reference} is neither on this machine nor in a gs:// or s3:// bucket.", "Download it first."
        )
    extra, client, _ = _SERVICES[_scheme(reference)]
    with at_place(f"{reference} is in a bucket. "):
        require_extra(extra, client, "upath")
    from upath import UPath

    # Orbax writes through another client, so a remembered listing would be out of date.
    path: Any = UPath(str(reference).rstrip("/"), use_listings_cache=False)
    return path


@contextlib.contextmanager
def reaching(path: Path, fix: str = "") -> Iterator[None]:
    """Puts a bucket's failures into words. Its clients raise many unrelated classes."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MeshwrightError) or not is_url(path):
            raise
        raise_if_unreachable(error, f"Cannot use {path}")
        raise InputError(
            f"Cannot use {path}: {type(error).__name__}: {first_line(error)}",
            f"Check the bucket's name, and sign in with: {_SERVICES[_scheme(path)][2]}. {fix}".strip(),
        ) from error


def names_in(folder: Path) -> list[str]:
    """Nothing if there is no such folder. Unlike `exists`, this does not take a refusal for an absence."""
    with reaching(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not is_url(folder):
            return sorted(each.name for each in folder.iterdir())
        bucket: Any = folder  # Its `iterdir` first asks `is_dir`, which says no to any error.
        prefix = f"{bucket.path.rstrip('/')}/"
        listed = (name.rstrip("/") for name in bucket.fs.ls(bucket.path, detail=False))
        return sorted({name.removeprefix(prefix) for name in listed if name.startswith(prefix)})
    return []


def open_binary(path: Path, read_ahead: int = 2**24) -> IO[bytes]:
    options: Any = {"block_size": read_ahead} if is_url(path) else {}
    return path.open("rb", **options)


def copy_file(source: Path, target: Path) -> None:
    if not is_url(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with open_binary(source) as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing, 2**24)


def mirror(files: Sequence[Any]) -> Path:
    """A folder in the cache with these objects, under their last names. It is fetched again if any has changed."""

    def fetch(folder: Path) -> None:
        for each in files:
            with reaching(each):
                copy_file(each, folder / each.name)

    return cached_folder("buckets", cache_key(*([str(each), _version(each)] for each in files)), fetch)


def mirror_folder(folder: Any) -> Path:
    """A copy in the cache of all that is under a prefix. It is fetched again if any object has changed."""
    with reaching(folder):
        listed = folder.fs.find(folder.path, detail=True)
    versions = {name.removeprefix(f"{folder.path}/"): version_in(facts) for name, facts in sorted(listed.items())}
    names = [name for name in versions if not name.endswith("/") and ".." not in name.split("/") and name[0] != "/"]

    def fetch(copy: Path) -> None:
        with reaching(folder), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(lambda name: copy_file(folder / name, copy / name), names))

    return cached_folder("buckets", cache_key(str(folder), versions), fetch)


def _version(file: Any) -> list[str]:
    with reaching(file):
        return version_in(file.fs.info(file.path))


def version_in(facts: Mapping[str, Any]) -> list[str]:
    """What changes when an object does."""
    return [str(facts.get(key)) for key in ("size", "ETag", "generation", "md5Hash")]


def objects_at(path: Any) -> list[Path]:
    """The one of this name, or else all under this prefix, or else all that this pattern matches."""
    with reaching(path):
        store = path.fs
        names = store.glob(path.path) if "*" in path.path else store.find(path.path)
    return [locate(f"{_scheme(path)}://{name}") for name in sorted(names) if not name.endswith("/")]


def files_in(folder: Path) -> list[str]:
    """The paths from a folder to all its files, at any depth. A link counts as a file, and is not followed."""
    if is_url(folder):
        prefix = f"{folder}/"
        return [str(each).removeprefix(prefix) for each in objects_at(folder) if str(each).startswith(prefix)]
    paths = (each for each in folder.rglob("*") if each.is_symlink() or not each.is_dir())
    return sorted(each.relative_to(folder).as_posix() for each in paths)


def delete_files(folder: Path, names: Iterable[str]) -> None:
    """Also deletes the folders that this leaves empty, up to `folder`, which stays."""
    for name in names:
        with reaching(folder):
            (folder / name).unlink(missing_ok=True)
        _prune(folder, name)


def move_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Within one disk or bucket."""
    for name in names:
        if is_url(source):
            store: Any = source
            with reaching(source):
                store.fs.cp_file(str(source / name), str(target / name))
                (source / name).unlink()
        else:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(target / name)
            _prune(source, name)


def _prune(folder: Path, name: str) -> None:
    if is_url(folder):
        return
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def remove_empty_folders(folder: Any) -> None:
    """A bucket with a hierarchical namespace keeps a folder after its last object. Others have no folders to list."""
    with reaching(folder):
        listed = folder.fs.find(folder.path, withdirs=True, detail=True)
    folders = {name.rstrip("/") for name, facts in listed.items() if facts["type"] == "directory"}
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It holds a user's file.
            folder.fs.rmdir(name)


def check_writable(folder: Path, fix: str = "") -> None:
    probe = folder / f".writable-{uuid.uuid4().hex}"
    with reaching(folder, fix):
        probe.write_bytes(b"yes")
        probe.unlink()
