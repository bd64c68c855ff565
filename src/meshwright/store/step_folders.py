"""The folders of a run's checkpoints: which are whole, and how to delete one without a user's files in it."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from meshwright.io.buckets import delete_files, files_in, move_files, names_in, remove_empty_folders
from meshwright.io.files import read_cached_json
from meshwright.io.terminal import warn

# All that Orbax writes. If a later Orbax adds a name, that file is left behind, and nothing is lost.
_ORBAX_FILE = re.compile(
    r"_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt|array_metadatas/process_\d+"
    r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
    r"|uploaded/process_\d+"
)
# In S3, each array is a folder of plain Zarr.
_ZARR_FILE = re.compile(r"((?:weights|average|buffers|optimizer|step|key)(?:\.[^/]+)?)/(?:\.zarray|\d+(?:\.\d+)*)")
_HALF_WRITTEN = re.compile(r"\d+\.orbax-checkpoint-tmp(-\d+)?")
_DAMAGED = re.compile(r"\d+\.damaged-[0-9a-f]{4}")
_ASIDE = re.compile(r"(\d+)\.meshwright-aside")
COMMITTED = "commit_success.txt"
UPLOADED = "uploaded"


def _orbax_files(folder: Path) -> list[str]:
    names = set(files_in(folder))
    arrays = [match[0] for match in map(_ZARR_FILE.fullmatch, names) if match and f"{match[1]}/.zarray" in names]
    return sorted([*filter(_ORBAX_FILE.fullmatch, names), *arrays])


class StepFolders:
    """`folder/STEP` is whole by the time that it has that name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        numbers = [name for name in names_in(self.folder) if re.fullmatch(r"0|[1-9][0-9]*", name)]
        return sorted(
            int(name) for name in numbers if self._is_checkpoint(self.folder / name) and not self._is_copy(name)
        )

    def size(self) -> int:
        """In bytes, of all the checkpoints."""
        folders = [self.folder / str(step) for step in self.steps()]
        return sum((folder / name).stat().st_size for folder in folders for name in _orbax_files(folder))

    def make_room(self, step: int) -> None:
        """Orbax refuses a folder that exists, so a user's files in it wait aside until `tidy`."""
        self.sweep()
        self.tidy()
        self._put_aside(step)

    def delete(self, step: int) -> None:
        self._put_aside(step)  # So that a crash leaves no half of a checkpoint under a step's name.
        self.tidy()

    def mark_damaged(self, step: int, name: str) -> None:
        self._rename(str(step), name)

    def clear(self) -> None:
        self.sweep()
        self.tidy()
        for step in self.steps():
            self.delete(step)
        for name in filter(_DAMAGED.fullmatch, names_in(self.folder)):
            self._delete_orbax_files(name)

    def tidy(self) -> None:
        """Of each folder that was put aside, deletes the checkpoint, and puts any other files back."""
        for match in filter(None, map(_ASIDE.fullmatch, names_in(self.folder))):
            aside = self.folder / match[0]
            if aside.is_symlink() or aside.is_file():
                self._keep(match[0], match[1])
                continue
            self._delete_orbax_files(match[0])
            move_files(aside, self.folder / match[1], files_in(aside))
            self._remove_if_empty(aside)

    def _put_aside(self, step: int) -> None:
        if str(step) in names_in(self.folder):
            if self._is_copy(str(step)):
                self._keep(str(step), str(step))
            else:
                self._rename(str(step), f"{step}.meshwright-aside")

    def _keep(self, name: str, step: str) -> None:
        kept = f"{step}.kept-{uuid.uuid4().hex[:4]}"
        self._rename(name, kept)
        warn(f"The run did not write {self.folder / step}, so that is kept as {kept}.")

    def _is_copy(self, name: str) -> bool:
        """Whether a checkpoint was saved under another number. Those of the first release do not say."""
        if "_CHECKPOINT_METADATA" not in names_in(self.folder / name):
            return False
        stored = read_cached_json(self.folder / name / "_CHECKPOINT_METADATA").get("custom_metadata") or {}
        return str(stored.get("step", name)) != name

    def _delete_orbax_files(self, name: str) -> None:
        if (self.folder / name).is_symlink():  # What it points to is not the run's to delete.
            return
        delete_files(self.folder / name, _orbax_files(self.folder / name))
        self._remove_if_empty(self.folder / name)

    def _is_checkpoint(self, folder: Path) -> bool:
        return any(map(_ORBAX_FILE.fullmatch, names_in(folder)))

    def _rename(self, name: str, new_name: str) -> None:
        (self.folder / name).rename(self.folder / new_name)

    def _remove_if_empty(self, folder: Path) -> None:
        for each in (*sorted(folder.rglob("*"), reverse=True), folder):
            with contextlib.suppress(OSError):
                each.rmdir()

    def sweep(self) -> None:
        """Deletes what a crash left half written."""
        for name in filter(_HALF_WRITTEN.fullmatch, names_in(self.folder)):
            shutil.rmtree(self.folder / name)


class BucketStepFolders(StepFolders):
    """A bucket cannot rename a folder, so there Orbax marks a whole checkpoint with a file."""

    def __init__(self, folder: Path, check_lease: Callable[[], None]) -> None:
        super().__init__(folder)
        self._check_lease = check_lease

    def make_room(self, step: int) -> None:
        self._check_lease()
        super().make_room(step)

    def delete(self, step: int) -> None:
        self._check_lease()
        delete_files(self.folder / str(step), [COMMITTED])
        self._delete_orbax_files(str(step))

    def _delete_orbax_files(self, name: str) -> None:
        self._check_lease()
        super()._delete_orbax_files(name)

    def _is_checkpoint(self, folder: Path) -> bool:
        return COMMITTED in names_in(folder)

    def _rename(self, name: str, new_name: str) -> None:
        self._check_lease()
        names = sorted(files_in(self.folder / name), key=lambda each: each != COMMITTED)
        move_files(self.folder / name, self.folder / new_name, names)
        self._remove_if_empty(self.folder / name)

    def _remove_if_empty(self, folder: Path) -> None:
        remove_empty_folders(folder)

    def sweep(self) -> None:
        for name in filter(str.isdigit, names_in(self.folder)):
            if not self._is_checkpoint(self.folder / name):
                self._delete_orbax_files(name)
