"""What a model's name points to: a run, one of its checkpoints, a folder, a bucket or the hub."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from meshwright.config.load import AnyConfig
from meshwright.errors import InputError
from meshwright.io.buckets import is_url, locate, names_in
from meshwright.io.files import read_optional_json
from meshwright.io.hub import hub_id
from meshwright.store.best import BEST, is_our_link
from meshwright.store.bucket_run import open_run
from meshwright.store.model_files import PIPELINE_INDEX, ModelFiles, find_model
from meshwright.store.run_folder import RunFolder


class Location:
    """`config` describes a checkpoint whose own files do not say what model they hold."""

    def __init__(self, reference: str | Path, config: Any = None) -> None:
        self.reference = str(reference)
        self.config = config
        self.path = locate(reference)
        self.run = open_run(reference)  # It may not exist.
        self.step: int | None = None  # Given if the reference is RUN/checkpoints/STEP, or RUN/best.
        if self.path.name.isdigit() and self.path.parent.name == "checkpoints":
            run = open_run(self.path.parent.parent)
            if run.exists():
                self.run = run
                self.step = int(self.path.name)
        elif self.path.name == BEST and (run := open_run(self.path.parent)).exists() and not _is_users(self.path):
            self.run = run
            self.step = _best_step(run)

    @functools.cached_property
    def record(self) -> tuple[AnyConfig, dict[str, Any]]:
        """A run's settings and its origin."""
        return self.run.read()

    @functools.cached_property
    def recipe(self) -> str | None:
        """None unless this is a run."""
        return self.record[0].recipe if self.run.exists() else None

    @functools.cached_property
    def files(self) -> ModelFiles:
        """Of a model that is not a run. The hub is asked once, and for no weights."""
        return find_model(self.reference)

    @property
    def is_folder(self) -> bool:
        return is_url(self.reference) or self.run.path.is_dir()

    def names_one_of(self, architectures: Collection[str]) -> bool:
        return self.reference.lower() in architectures and not self.is_folder

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The model's config.json, or nothing. This downloads no weights."""
        return self._read("config.json")

    @functools.cached_property
    def pipeline(self) -> dict[str, Any]:
        """The index of one of diffusers' pipelines, or nothing."""
        return self._read(PIPELINE_INDEX)

    def _read(self, name: str) -> dict[str, Any]:
        if self.recipe:
            folder = self.run.model_folder
        elif self.is_folder:
            folder = self.path if name in names_in(self.path) else self.run.path
        elif self.run.path.exists() or hub_id(self.reference) is None:
            return {}  # It is an archive, or a mistake that the family will name.
        else:
            folder = self.files.folder
        return read_optional_json(folder / name)

    def checkpoint(self) -> tuple[int, str]:
        """A run's step, by default its latest, and a name for that which is good from any working directory."""
        run = self.run.location
        steps = self.run.checkpoints.steps()
        if not steps:
            raise InputError(f"The run {run} has no checkpoint yet.", "Let it train until it has saved one.")
        if self.step is None:
            return steps[-1], str(run.resolve())
        if self.step not in steps:
            raise InputError(f"The run {run} has no checkpoint {self.step}.", f"It has: {', '.join(map(str, steps))}.")
        return self.step, str(run.resolve() / "checkpoints" / str(self.step))


def _is_users(best: Path) -> bool:
    """A user may have exported a model under that name. Copying a run makes a folder of the link, which is not one."""
    if best.is_symlink():
        return not is_our_link(best)
    names = names_in(best)
    return bool(names) and "_CHECKPOINT_METADATA" not in names


def _best_step(run: RunFolder) -> int:
    run.fetch_logs()
    best = run.standing()
    if best.step is not None and best.step in run.checkpoints.steps():
        return best.step
    reason = f"that of step {best.step:,} was not kept" if best.step else f"its log has no {best.metric}"
    raise InputError(
        f"The run {run.location} has no best checkpoint: {reason}.", f"Name {run.location}, for its latest."
    )


def tokenizer_folder(reference: str | Path) -> Path:
    run = Location(reference).run
    return run.model_folder if run.exists() else find_model(str(reference)).folder


def from_anywhere(reference: str | None) -> str | None:
    """A path made absolute. A hub id stays as it is."""
    path = Path(reference or "").expanduser()
    return str(path.absolute()) if reference and path.exists() else reference
