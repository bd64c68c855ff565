"""Paths that may lie in a Google Cloud Storage or S3 bucket."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from meshwright.errors import InputError, at_place, first_line, require_extra
from meshwright.io.cache import cache_key, cached_folder

# The extra, its client, and how to sign in.
_SERVICES = {
    "gs": ("gcs", "gcsfs", "gcloud auth application-default login"),
    "s3": ("s3", "s3fs", "aws configure"),
}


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
        if isinstance(error, InputError) or not is_url(path):
            raise
        raise InputError(
            f"Cannot use {path}: {type(error).__name__}: {first_line(error)}",
            f"Check the bucket's name, and sign in with: {_SERVICES[_scheme(path)][2]}. {fix}".strip(),
        ) from error


def names_in(folder: Path) -> list[str]:
    """Nothing if there is no such folder. Unlike `exists`, this does not take a refusal for an absence."""
    with reaching(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(each.name for each in folder.iterdir())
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


def check_writable(folder: Path, fix: str = "") -> None:
    probe = folder / f".writable-{uuid.uuid4().hex}"
    with reaching(folder, fix):
        probe.write_bytes(b"yes")
        probe.unlink()
