"""Hosts under Slurm. The batch script runs `launch` again inside the allocation, where it watches srun."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshwright.errors import InputError
from meshwright.launch.process import Process

_WARNING_S = 120
_CPUS_PER_GPU = 4


def _cpu_options(options: Sequence[str]) -> list[str]:
    """sbatch's default is one CPU a task, which cannot read and decode a batch in time."""
    if any(re.match(r"-c|--cpus-per-|--exclusive|--oversubscribe|--mincpus", each) for each in options):
        return []
    wants_gpus = any(re.match(r"-G|--gpus|--gres[= ].*gpu", each) for each in options)
    return [f"--cpus-per-gpu={_CPUS_PER_GPU}" if wants_gpus else "--exclusive"]


def stop_command(job: str) -> str:
    """A plain `scancel` signals srun too, which kills its tasks before they have saved."""
    return f"scancel --batch --signal=TERM {job}"


def batch_script(command: Sequence[str], num_hosts: int, options: Sequence[str], launch_flags: Sequence[str]) -> str:
    if any(not each.startswith("-") or not each.isprintable() for each in options):
        raise InputError("--sbatch takes one of sbatch's options.", "Write it as in: --sbatch=--time=2:00:00")
    # Slurm splits these lines at spaces, except between double quotes.
    quoted = ['"' + each.replace("\\", "\\\\").replace('"', '\\"') + '"' if " " in each else each for each in options]
    settings = ["--job-name=meshwright", f"--nodes={num_hosts}", "--ntasks-per-node=1", "--output=meshwright-%j.log"]
    settings += ["--open-mode=append", "--requeue", f"--signal=B:TERM@{_WARNING_S}", *_cpu_options(options), *quoted]
    inner = [sys.executable, "-m", "meshwright", "launch", "--srun", *launch_flags, "--", *command]
    return "\n".join(["#!/bin/sh", *(f"#SBATCH {each}" for each in settings), f"exec {shlex.join(inner)}", ""])


def submit(script: str) -> tuple[str, Path]:
    """The job's id, and where its script is kept."""
    path = Path(f"meshwright-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.sbatch")
    path.write_text(script, encoding="utf-8")
    done = subprocess.run(["sbatch", "--parsable", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"Slurm refuses {path}: {done.stderr.strip()}", "Change --num-hosts or the --sbatch options.")
    return done.stdout.strip().partition(";")[0], path


class _Step(Process):
    def ask_to_stop(self) -> None:
        """srun would kill its tasks outright, but scancel passes the signal on to them."""
        subprocess.run(["scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"]], check=False)


def start_step(command: Sequence[str]) -> Iterator[tuple[None, Process]]:
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("--srun works inside a Slurm job.", "Submit one with --slurm.")
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):  # A requeued job must not delete its own work.
        command = [word for word in command if word != "--overwrite"]
    # With --wait, when one task ends the others have that long; a stopping job's last save ends on all at once.
    srun = ["srun", "--label", "--wait=20", "--input=none"]
    cpus = {"SRUN_CPUS_PER_TASK": count} if (count := os.environ.get("SLURM_CPUS_PER_TASK")) else {}
    yield None, _Step([*srun, sys.executable, "-m", "meshwright", *command], cpus)
