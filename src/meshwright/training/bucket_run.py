"""A run in a bucket. Checkpoints go straight there; the small files are worked on locally, and copied with each."""

import atexit
import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.buckets import check_writable, copy_file, is_url, locate, names_in, reaching, remove
from meshwright.files import cache_folder
from meshwright.training.checkpoints import Checkpoints
from meshwright.training.run_folder import WRITTEN, RunFolder

_WHOLE = "commit_success.txt"


class BucketCheckpoints(Checkpoints):
    """A bucket cannot rename a folder, so there Orbax marks a whole checkpoint with a file."""

    def steps(self) -> list[int]:
        numbers = filter(str.isdigit, names_in(self._folder))
        return sorted(int(name) for name in numbers if _WHOLE in names_in(self._folder / name))

    def _sweep(self) -> None:
        for name in set(filter(str.isdigit, names_in(self._folder))) - set(map(str, self.steps())):
            remove(self._folder / name)

    def _delete(self, step: int) -> None:
        remove(self._folder / str(step) / _WHOLE)
        remove(self._folder / str(step))

    def _set_aside(self, step: int, name: str) -> None:
        folder: Any = self._folder
        for file in folder.fs.find((folder / str(step)).path):
            folder.fs.cp_file(file, file.replace(f"{folder.path}/{step}/", f"{folder.path}/{name}/", 1))
        self._delete(step)


class CopiedRun(RunFolder):
    """Works on local copies of the small files."""

    def __init__(self, location: Path) -> None:
        super().__init__(tempfile.mkdtemp(prefix="meshwright-run-"))
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self.location = location
        self._published: dict[Path, tuple[int, int]] = {}
        self._fetch("config.json")
        if self.exists():
            self._fetch(*(f"model/{name}" for name in names_in(location / "model")))

    def _fetch(self, *names: str) -> None:
        for name in names:
            with reaching(self.location), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                copy_file(self.location / name, self.path / name)
                self._published[self.path / name] = _version(self.path / name)


class BucketRun(CopiedRun):
    def __init__(self, location: Path) -> None:
        super().__init__(location)
        self.checkpoints = BucketCheckpoints(location / "checkpoints")

    def publish(self) -> None:
        files = [
            file for file in self.path.rglob("[!.]*") if file.is_file() and self.path / "wandb" not in file.parents
        ]
        # The config of an original run is copied to its new name before ours takes the old one.
        for file in sorted(files, key=lambda file: ("config.json" not in file.name, file == self.config_file)):
            if (version := _version(file)) != self._published.get(file):
                with reaching(self.location):
                    copy_file(file, self.location / file.relative_to(self.path).as_posix())
                self._published[file] = version

    def _lock_file(self) -> Path:
        """Only the processes of this machine are kept out."""
        return cache_folder("locks") / hashlib.sha256(str(self.location).encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def claimed(self, beside_original: bool = False) -> Iterator[None]:
        with super().claimed(beside_original):
            check_writable(self.location, "Or train into a local folder with --out.")
            self._fetch("summary.json", "metrics.jsonl")
            yield

    def clear(self) -> None:
        super().clear()
        for step in self.checkpoints.steps():
            remove(self.location / "checkpoints" / str(step) / _WHOLE)
        for name in set(WRITTEN) & set(names_in(self.location)):
            remove(self.location / name)


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size


def open_run(reference: str | Path) -> RunFolder:
    return BucketRun(locate(reference)) if is_url(reference) else RunFolder(reference)
