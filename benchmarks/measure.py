"""Runs a command, and measures it from outside."""

import os
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.native import build


class Measured(NamedTuple):
    started: float
    seconds: float
    peak_gib: float  # Resident memory of the largest process.
    output: str
    status: int


def processor() -> str:
    """Under Linux."""
    facts = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    name = f"{facts.get('model name')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{len(os.sched_getaffinity(0))} cores of {name}; CPU kernels: {build.describe()}"


def manual() -> str:
    """Python's own manual as one line of ASCII: English that every machine has."""
    return " ".join(" ".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore").decode().split())


def measure(command: Sequence[object], environment: Mapping[str, str], statuses: Sequence[int] = (0,)) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.time()
        process = subprocess.Popen(
            list(map(str, command)), env={**os.environ, **environment}, stdout=output, stderr=errors
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        seconds = time.time() - started
        output.seek(0)
        errors.seek(0)
        if status not in statuses:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
        peak_gib = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        return Measured(started, seconds, peak_gib, output.read(), status)
