"""Which of a run's validations went best. It follows from the log alone, so a resumed run finds it again."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from meshwright.config.run import RunConfig

BEST = "best"


def is_better(metric: str, value: float, other: float) -> bool:
    return value < other if metric.endswith("loss") else value > other


class Standing:
    def __init__(self, config: RunConfig, log: Iterable[Mapping[str, Any]], last_step: int) -> None:
        """The log may go on past the `last_step` that a checkpoint holds."""
        self.metric = config.best_metric
        self.step: int | None = None
        self.value: float | None = None
        self._patience = config.patience
        self._num_since = 0
        for record in log:
            if record["step"] <= last_step:
                self.add(record)

    def add(self, record: Mapping[str, Any]) -> None:
        value = record.get(self.metric)
        if value is None:
            return
        self._num_since += 1
        if self.value is None or is_better(self.metric, value, self.value):
            self.step = record["step"]
            self.value = value
            self._num_since = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self._num_since >= self._patience


def is_our_link(path: Path) -> bool:
    """Ours end in a dot, which tells them from a link that the user has made to a checkpoint."""
    is_link = path.name == BEST and path.is_symlink()
    return is_link and re.fullmatch(r"checkpoints/\d+/\.", os.readlink(path)) is not None  # noqa: PTH115


def link_best(run: Path, step: int | None) -> None:
    """The link is for people and their tools. Whatever else has its name is the user's, and stays."""
    link = run / BEST
    with contextlib.suppress(OSError):  # Not every file system has links.
        if is_our_link(link):
            link.unlink()
        if step is not None:
            link.symlink_to(f"checkpoints/{step}/.", target_is_directory=True)
