"""Starts `probe.py` in another interpreter, with a time limit, so that a crash or a hang is only a result."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.diagnose.probe import MARK

_KEPT_BYTES = 2**17
_SOURCE = Path(__file__).with_name("probe.py")


@dataclass(frozen=True)
class Probed:
    results: list[dict[str, Any]]
    log: str  # The end of standard error.
    status: int | None  # None if it had to be stopped. A negative one is a signal.

    @property
    def unfinished(self) -> str | None:
        """The step in which the process ended."""
        return self.results[-1].get("started") if self.results else None

    @property
    def hung(self) -> bool:
        return self.status is None or "Timeout (" in self.log


def run_probe(
    python: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str], limit_s: float
) -> Probed:
    # With -c the working directory is searched first, as it is for the user's own script. -B writes no files.
    command = [*python, "-B", "-c", _SOURCE.read_text(encoding="utf-8"), *arguments]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": log}
            status = subprocess.run(command, env=environment, timeout=limit_s, check=False, **streams).returncode
        output.seek(0)
        results = [json.loads(line[len(MARK) :]) for line in output if line.startswith(MARK.encode())]
        log.seek(max(0, log.seek(0, 2) - _KEPT_BYTES))
        return Probed(results, log.read().decode(errors="replace"), status)
