"""The run folder: what it holds, who may write to it, and whether a command continues it."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from meshwright.config.load import RECORD_KEYS, AnyConfig, build_config, flattened
from meshwright.config.run import RunConfig
from meshwright.errors import InputError
from meshwright.io.buckets import delete_files, names_in
from meshwright.io.files import read_cached_json, read_json, write_json, write_text
from meshwright.io.ownership import MANIFEST, own_files, set_aside
from meshwright.io.terminal import warn
from meshwright.store.best import Standing, link_best
from meshwright.store.checkpoints import Checkpoints
from meshwright.store.model_files import TOKENIZER_FILES
from meshwright.store.step_folders import StepFolders

FORMAT_VERSION = 1
MODEL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
TRAINING_SET = "number of training examples"  # In a run's origin. With the data, it tells how that was split.
_EXTENDED_FROM = "extended from"  # In a run's origin: its last and best steps, before it was made longer.
_LOGS = ("summary.json", "metrics.jsonl", "report.html")
OWN_FOLDERS = ("checkpoints", "model", "tensorboard", "wandb")
_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\..*\.\d{19}")  # Ours end with the time in nanoseconds.
_KEPT_CONFIG = "original_config.json"


def is_stage(name: str) -> bool:
    """A cascade keeps the runs of its later stages in that of its first."""
    return re.fullmatch(r"stage-\d", name) is not None


def stage_folder(cascade: Path, stage: int) -> Path:
    name = f"stage-{stage}"
    return cascade if stage == 1 or cascade.name == name else cascade / name


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.location = self.path  # Where the run is kept, which for a bucket is not where its files are worked on.
        self.config_file = self.path / "config.json"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.report_file = self.path / "report.html"
        self.model_folder = self.path / "model"
        self.events_folder = self.path / "tensorboard"
        self.checkpoints = Checkpoints(StepFolders(self.path / "checkpoints"))

    @property
    def name(self) -> str:
        return self.location.resolve().name

    def publish(self) -> None:
        """Brings the location up to date with `path`."""

    def fetch_logs(self) -> None:
        """Brings `path` up to date with the location's metrics and summary."""

    def exists(self) -> bool:
        return self.config_file.is_file() and read_json(self.config_file).keys() >= set(RECORD_KEYS)

    def read(self) -> tuple[AnyConfig, dict[str, Any]]:
        """The run's settings and its origin."""
        values = read_json(self.config_file)
        version, origin = (values.pop(key) for key in RECORD_KEYS)
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.config_file} has format version {version}, and this Meshwright reads up to {FORMAT_VERSION}.",
                "Upgrade Meshwright.",
            )
        values.setdefault("data", {}).setdefault("reading", 1)  # The first release had one way to read data.
        return build_config(values, {}, str(self.config_file)), origin

    def has_begun(self) -> bool:
        """A run that never took a step has nothing to lose."""
        return self.exists() and (self.checkpoints.latest() is not None or any(self.read_metrics()))

    def job(self) -> str | None:
        """The id of the `launch` that last trained here."""
        return read_json(self.config_file)["origin"].get("job") if self.exists() else None

    def standing(self) -> Standing:
        return Standing(self.read()[0], self.read_metrics(), self.checkpoints.latest() or 0)

    def best_step(self) -> int | None:
        """None if it has not validated, or has not kept that checkpoint."""
        step = self.standing().step
        return step if step in self.checkpoints.steps() else None

    def link_best(self, step: int | None) -> None:
        link_best(self.path, step)

    def earlier_endings(self) -> list[int]:
        """Their checkpoints stay, as other runs may have started from them."""
        return self.read()[1].get(_EXTENDED_FROM, [])

    def endings_before(self, config: RunConfig) -> dict[str, list[int]]:
        """For the origin of this run, when it goes on with that config."""
        stored, _ = self.read()
        endings = self.earlier_endings()
        if (config.steps, config.patience) != (stored.steps, stored.patience) and "after" in self.read_summary():
            endings = sorted(filter(None, {*endings, self.checkpoints.latest(), self.best_step()}))
        return {_EXTENDED_FROM: endings} if endings else {}

    def write(self, config: RunConfig, origin: Mapping[str, Any]) -> None:
        if self.config_file.exists() and not self.exists():
            self.config_file.rename(self.path / _KEPT_CONFIG)
            warn(f"The config.json that was in {self.location} is now {_KEPT_CONFIG}, as the run needs that name.")
        write_json(self.config_file, {"format_version": FORMAT_VERSION, **config.model_dump(), "origin": origin})

    def _check_usable(self, foreign_run_marker: str | None) -> None:
        names = {name for name in names_in(self.location) if not (name.startswith(".") or is_stage(name))}
        shared = foreign_run_marker in names and names.isdisjoint((*_LOGS, *OWN_FOLDERS, _KEPT_CONFIG))
        if names and not (self.exists() or shared):
            raise InputError(
                f"{self.location} holds other files, and is not a run.", "Give --out a new or empty folder."
            )

    def _lock_file(self) -> Path:
        return self.path / ".lock"

    @contextlib.contextmanager
    def claimed(self, foreign_run_marker: str | None = None) -> Iterator[None]:
        """Keeps other processes out. The system lifts the lock however this process ends.

        A folder that has the `foreign_run_marker` holds another program's run, whose files are left alone.
        """
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(self._lock_file(), blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_usable(foreign_run_marker)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is training in {self.location}.",
                "Let it finish, stop it, or choose another --out.",
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a run folder: {error.strerror}.", "Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()
            if created and not self.config_file.exists():
                with contextlib.suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    for folder in created:
                        folder.rmdir()

    def check_continues(
        self, config: RunConfig, origin: Mapping[str, Any], free: tuple[str, ...], adjustable: tuple[str, ...]
    ) -> None:
        stored, stored_origin = self.read()
        if stored.recipe != config.recipe:
            raise InputError(
                f"{self.location} holds a run of the {stored.recipe} recipe.",
                "Choose another --out, or pass --overwrite to delete that run.",
            )
        before = flattened(stored.model_dump())
        now = flattened(config.model_dump())
        changed = {
            key: f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
            for key in now | before
            if before.get(key) != now.get(key) and (key == "compute.scan" or not key.startswith(free))
        }
        if (config.steps or 0) >= (stored.steps or 0):
            adjustable = (*adjustable, "steps", "epochs")
        changes = [text for key, text in changed.items() if key not in adjustable]
        if TRAINING_SET not in stored_origin:
            stored_origin[TRAINING_SET] = self._training_set_in_summary() or origin.get(TRAINING_SET)
        if before.get("data.seq_len") == now.get("data.seq_len"):
            changes = [f"the {key} has changed" for key in origin if origin[key] != stored_origin.get(key)] + changes
        if changes in (["the model has changed"], ["the teacher has changed"]):
            raise InputError(
                f"{self.location} holds a run of another config: {changes[0]}.",
                "If that is a run which has since gone on, name its earlier checkpoint, as RUN/checkpoints/STEP. "
                "Or choose another --out, or pass --overwrite to delete this run.",
            )
        if changes:
            raise InputError(
                f"{self.location} holds a run of another config: {'; '.join(changes[:6])}.",
                f"Choose another --out, or pass --overwrite to delete that run. To train its model in another way, "
                f"name it as the model: meshwright finetune {self.location} DATA --out NEW",
            )
        if changed:
            warn(f"The run goes on with other settings: {'; '.join(changed.values())}.")

    def _training_set_in_summary(self) -> str | None:
        """The first release stored this count only in a sentence."""
        sentence = self.read_summary().get("facts", {}).get("Data", "")
        match = re.search(r"([\d,]+) (picture|clip|row)s? [^;]*to train on", sentence)
        return match[1].replace(",", "") if match else None

    def clear(self) -> None:
        """Deletes what the run wrote. config.json stays, so that the folder is still known as a run.

        What is in wandb/ was written by that service's client, and may not have been uploaded.
        """
        events = self.location / "tensorboard"
        model = self.location / "model"
        self.link_best(None)
        self.checkpoints.folders.clear()
        delete_files(self.location, _LOGS)
        delete_files(events, filter(_EVENTS.fullmatch, names_in(events)))
        delete_files(model, [*own_files(model), MANIFEST])
        set_aside(model, [name for name in names_in(model) if name in MODEL_FILES])

    def read_summary(self) -> dict[str, Any]:
        """Empty if it is lost. It holds nothing that training needs."""
        return read_cached_json(self.summary_file)

    def update_summary(self, **values: Any) -> None:
        """A value of None takes its key out."""
        summary = {"format_version": FORMAT_VERSION} | self.read_summary() | values
        write_json(self.summary_file, {key: value for key, value in summary.items() if value is not None})

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.metrics_file.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # A crash can cut the last line short.
                    record = json.loads(line)
                    if isinstance(record, dict) and record.keys() >= {"step", "loss"}:
                        yield record

    def rewind_metrics(self, step: int, then: Mapping[str, Any] | None = None) -> None:
        """Drops the lines after a checkpoint, as those steps are about to be taken again. `then` is one to add."""
        kept = itertools.takewhile(lambda record: record["step"] <= step, self.read_metrics())
        write_text(self.metrics_file, "".join(json.dumps(record) + "\n" for record in (*kept, then) if record))
