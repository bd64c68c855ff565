"""Sends each step's figures to metrics.jsonl, TensorBoard and, if asked, Weights & Biases."""

import contextlib
import importlib.util
import json
import netrc
import os
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.config import RunConfig
from meshwright.errors import InputError
from meshwright.parallel import hosts
from meshwright.store.run_folder import RunFolder


def check_wandb(config: RunConfig) -> None:
    if config.wandb_project and importlib.util.find_spec("wandb") is None:
        raise InputError(
            "Logging to Weights & Biases needs its client.",
            'In Meshwright\'s folder run: pip install ".[wandb]"',
        )


def wandb_is_ready() -> bool:
    """Whether its client is installed, and would start without asking for a key."""
    if importlib.util.find_spec("wandb") is None:
        return False
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE", "online") != "online":
        return True
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        return any("wandb" in host for host in netrc.netrc(os.environ.get("NETRC")).hosts)
    return False


class MetricsLog(contextlib.ExitStack):
    def __init__(self, run: RunFolder, config: RunConfig, first_step: int) -> None:
        """`first_step` steps are done already. Whatever was logged after them is dropped."""
        super().__init__()
        wanted = config.wandb_project and hosts.is_leader()
        self._wandb = self.enter_context(_start_wandb(run, config)) if wanted else None
        run.rewind_metrics(first_step)
        self._file = self.enter_context(run.metrics_file.open("a", encoding="utf-8"))
        self._events = self.enter_context(contextlib.closing(_Events(run.events_folder, first_step + 1)))

    def write(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        self.plot(record)

    def plot(self, record: Mapping[str, Any]) -> None:
        self._events.write(record["step"], {name: value for name, value in record.items() if name != "step"})
        if self._wandb:
            self._wandb.log(dict(record))

    def sync(self) -> None:
        """Before a checkpoint, so that no checkpoint is ever ahead of the log."""
        os.fsync(self._file.fileno())


class _Events:
    """Written in the caller's thread. tensorboardX's own thread dies on a full disk, and its queue then blocks."""

    def __init__(self, folder: Path, first_step: int) -> None:
        library = _tensorboard()
        self._protocol, self._scalar = library.proto.event_pb2, library.summary.scalar
        folder.mkdir(exist_ok=True)
        # The suffix keeps a run that restarts within the same second from writing over its events.
        self._writer = library.event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # This tells TensorBoard to drop what an earlier file holds from this step on.
        self._add(first_step, session_log=self._protocol.SessionLog(status=self._protocol.SessionLog.START))

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._protocol.Event(wall_time=time.time(), step=step, **content))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._add(step, summary=self._scalar(name, value))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _tensorboard() -> Any:
    """Where torch is installed, tensorboardX imports it for one type hint, at 200 MB and some seconds."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]


def _start_wandb(run: RunFolder, config: RunConfig) -> Any:
    import wandb

    identity = run.read_summary().get("wandb_id") or uuid.uuid4().hex[:12]
    run.update_summary(wandb_id=identity)
    try:
        session = wandb.init(
            project=config.wandb_project,
            name=config.wandb_name or run.name,
            id=identity,
            resume="allow",
            dir=run.path,
            config=config.model_dump(),
        )
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases did not start: {error}", "Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    # Its own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
    session.define_metric("*", step_metric="step")
    return session
