"""A run in a bucket. Checkpoints go straight there; the small files are worked on locally, and copied with each."""

import atexit
import contextlib
import hashlib
import platform
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from meshwright.io.buckets import check_writable, copy_file, is_url, locate, names_in, reaching
from meshwright.io.cache import cache_folder
from meshwright.io.ownership import MANIFEST
from meshwright.store.checkpoints import Checkpoints
from meshwright.store.lease import Lease
from meshwright.store.run_folder import MODEL_FILES, RunFolder
from meshwright.store.s3_checkpoints import S3Checkpoints
from meshwright.store.step_folders import BucketStepFolders


class CopiedRun(RunFolder):
    """Works on local copies of the small files."""

    def __init__(self, location: Path) -> None:
        super().__init__(tempfile.mkdtemp(prefix="meshwright-run-"))
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self.location = location
        self._published: dict[Path, tuple[int, int]] = {}
        self._fetch_description()

    def fetch_logs(self) -> None:
        self._fetch("summary.json", "metrics.jsonl")

    def link_best(self, step: int | None) -> None:
        """A bucket has no links, and a host that follows makes none."""

    def _fetch_description(self) -> None:
        self._fetch("config.json")
        if self.exists():
            names = names_in(self.location / "model")
            self._fetch(*(f"model/{name}" for name in names if name in (*MODEL_FILES, MANIFEST)))

    def _fetch(self, *names: str) -> None:
        for name in names:
            with reaching(self.location), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                copy_file(self.location / name, self.path / name)
                self._published[self.path / name] = _version(self.path / name)

    def _forget_copies(self) -> None:
        shutil.rmtree(self.model_folder, ignore_errors=True)
        self.summary_file.unlink(missing_ok=True)
        self.metrics_file.unlink(missing_ok=True)


class BucketRun(CopiedRun):
    def __init__(self, location: Path) -> None:
        super().__init__(location)
        self._lease = Lease(location)
        kind = S3Checkpoints if str(location).startswith("s3://") else Checkpoints
        self.checkpoints = kind(BucketStepFolders(location / "checkpoints", self._lease.check))

    def publish(self) -> None:
        self._lease.check()
        written = (*self.path.rglob("[!.]*"), self.model_folder / MANIFEST)
        files = [file for file in written if file.is_file() and self.path / "wandb" not in file.parents]
        # The config of an original run is copied to its new name before ours takes the old one.
        for file in sorted(files, key=lambda file: ("config.json" not in file.name, file == self.config_file)):
            if (version := _version(file)) != self._published.get(file):
                with reaching(self.location):
                    copy_file(file, self.location / file.relative_to(self.path).as_posix())
                self._published[file] = version

    def _lock_file(self) -> Path:
        """This keeps out the processes of this machine, and the lease those of others."""
        return cache_folder("locks") / hashlib.sha256(str(self.location).encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def claimed(self, foreign_run_marker: str | None = None) -> Iterator[None]:
        with super().claimed(foreign_run_marker):
            check_writable(self.location, "Or train into a local folder with --out.")
            with self._lease.held(_machine()):
                self._fetch_description()  # The job that had the lease may have begun the run meanwhile.
                self.fetch_logs()
                yield

    def clear(self) -> None:
        super().clear()
        self._forget_copies()


def _machine() -> str:
    """A name for all the processes that share this one's lock files."""
    file = cache_folder("locks") / "machine"
    with contextlib.suppress(FileExistsError), file.open("x", encoding="utf-8") as stream:
        stream.write(uuid.uuid4().hex)
    return f"{platform.node()}-{file.read_text(encoding='utf-8')}"


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size


def open_run(reference: str | Path) -> RunFolder:
    return BucketRun(locate(reference)) if is_url(reference) else RunFolder(reference)
