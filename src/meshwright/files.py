"""Where Meshwright keeps files, and how it writes them so that a crash leaves no half of one."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from meshwright.errors import InputError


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


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial-{os.getpid()}")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder whose contents take the place of those of `path` only if the block ends well."""
    # A folder that exists may be a mount point or someone's working directory, so it is filled in place.
    exists = path.exists()
    staging = (path if exists else path.parent) / f".{path.name}.partial-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if not exists:
            staging.rename(path)
            return
        for old in list(path.iterdir()):
            if old.is_file():
                old.unlink()
            elif ".partial-" not in old.name:
                shutil.rmtree(old)
        for new in list(staging.iterdir()):
            new.rename(path / new.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
