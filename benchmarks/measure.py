"""Runs a command, and measures it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Measured(NamedTuple):
    started: float
    seconds: float
    peak_gib: float  # Resident memory of the largest process.
    output: str


def measure(command: Sequence[object], environment: Mapping[str, str]) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.time()
        process = subprocess.Popen(
            list(map(str, command)), env={**os.environ, **environment}, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
        return Measured(
            started, seconds, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), output.read()
        )
