"""Paths that may lie in a Google Cloud Storage or S3 bucket."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from meshwright.errors import InputError, at_place, first_line, require_extra
from meshwright.files import cache_folder, staged_folder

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
    key = hashlib.sha256(json.dumps([[str(each), _version(each)] for each in files]).encode()).hexdigest()[:32]
    folder = cache_folder("buckets") / key
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with staged_folder(folder) as staging:
                for each in files:
                    with reaching(each):
                        copy_file(each, staging / each.name)
    return folder


def _version(file: Any) -> list[str]:
    with reaching(file):
        facts = file.fs.info(file.path)
    return [str(facts.get(key)) for key in ("size", "ETag", "generation", "md5Hash")]


def objects_at(path: Any) -> list[Path]:
    """The one of this name, or else all under this prefix, or else all that this pattern matches."""
    with reaching(path):
        store = path.fs
        names = store.glob(path.path) if "*" in path.path else store.find(path.path)
    return [locate(f"{_scheme(path)}://{name}") for name in sorted(names) if not name.endswith("/")]


def remove(path: Any) -> None:
    """A bucket's object, or all under a prefix."""
    with contextlib.suppress(FileNotFoundError):
        path.fs.rm(path.fs.find(path.path) or path.path)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """As `staged_folder`. For a bucket the files are uploaded at the end, those at the top last."""
    if not is_url(folder):
        with staged_folder(folder) as staging:
            yield staging
        return
    check_writable(folder)
    with tempfile.TemporaryDirectory(dir=cache_folder("uploads")) as name:
        yield Path(name)
        files = sorted(filter(Path.is_file, Path(name).rglob("*")), key=lambda file: -len(file.parts))
        written = {file.relative_to(name).as_posix(): file for file in files}
        with reaching(folder):
            for old in names_in(folder):
                remove(folder / old)
            for relative, file in written.items():
                copy_file(file, folder / relative)


def check_writable(folder: Path, fix: str = "") -> None:
    with reaching(folder, fix):
        (folder / ".writable").write_bytes(b"yes")
        remove(folder / ".writable")
