"""Sends each step's figures to metrics.jsonl, TensorBoard and, if asked, Weights & Biases."""

import contextlib
import importlib.util
import json
import netrc
import os
import uuid
from collections.abc import Mapping
from typing import Any

from meshwright.config.run import RunConfig
from meshwright.errors import InputError
from meshwright.parallel import hosts
from meshwright.store.run_folder import RunFolder
from meshwright.training.tensorboard import open_events, write_scalars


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
        self._events = self.enter_context(open_events(run.events_folder, first_step + 1))

    def write(self, record: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        self.plot(record)

    def plot(self, record: Mapping[str, Any]) -> None:
        write_scalars(self._events, record["step"], {name: value for name, value in record.items() if name != "step"})
        if self._wandb:
            self._wandb.log(dict(record))

    def sync(self) -> None:
        """Before a checkpoint, so that no checkpoint is ever ahead of the log."""
        os.fsync(self._file.fileno())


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
