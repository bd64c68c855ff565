"""`meshwright launch`."""

import functools
import itertools
import shlex
import shutil
from typing import Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError, require_extra
from meshwright.io.terminal import say
from meshwright.launch import slurm as on_slurm
from meshwright.launch.cloud_tpu import CloudTpu
from meshwright.launch.local import start_local
from meshwright.launch.supervisor import Starter, supervise
from meshwright.parallel.cluster import MOST_HOSTS

_TPU = "Cloud TPU"
_EXAMPLE = "meshwright launch --local 2 -- finetune MODEL DATA --out RUN"


def launch(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="A train, finetune or eval command.")],
    local: Annotated[int | None, Option(min=1, max=64, metavar="N", help="Run N processes on this machine.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run one process a node of this Ray cluster.")] = None,
    slurm: Annotated[bool, Option("--slurm", help="Write a batch script, and submit it.")] = False,
    srun: Annotated[bool, Option("--srun", help="Run inside the present Slurm allocation.")] = False,
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="Such as --sbatch=--gres=gpu:8.")] = None,
    num_hosts: Annotated[
        int | None, Option(min=1, max=MOST_HOSTS, help="For Slurm, by default 1; for Ray, all nodes.")
    ] = None,
    tpu: Annotated[str | None, Option(metavar="NAME", help="Run on this TPU.", rich_help_panel=_TPU)] = None,
    zone: Annotated[str | None, Option("--zone", "--tpu_region", rich_help_panel=_TPU)] = None,
    kind: Annotated[
        str | None, Option("--type", metavar="v3-32", help="Create it, if it is absent.", rich_help_panel=_TPU)
    ] = None,
    runtime_version: Annotated[str | None, Option(help="By default, the type's own.", rich_help_panel=_TPU)] = None,
    preemptible: Annotated[
        bool, Option("--preemptible", help="Create it so, and replace it when preempted.", rich_help_panel=_TPU)
    ] = False,
    max_restarts: Annotated[int, Option(min=0, help="How often to go on from the last checkpoint.")] = 3,
    wait: Annotated[float, Option(min=1, metavar="SECONDS", help="For Ray's nodes, or for the TPU.")] = 900,
    dry_run: Annotated[bool, Option("--dry-run", help="Print gcloud's commands, or the batch script.")] = False,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Run a command on many hosts, and start it again from its last checkpoint when one fails."""
    if sum(map(bool, (local, ray, slurm, srun, tpu))) != 1:
        raise InputError("launch needs one of --local, --ray, --slurm, --srun and --tpu.", f"For example: {_EXAMPLE}")
    if dry_run and not (slurm or tpu):
        raise InputError("--dry-run is for --slurm and --tpu.", "Leave it out.")
    command = command[command[0] == "meshwright" :]
    if not {"train", "finetune", "eval"} & set(command):
        raise InputError("launch runs train, finetune or eval.", f"For example: {_EXAMPLE}")
    passed = {"--mesh": mesh, "--platform": platform, "--cpu-devices": cpu_devices}
    command += [f"{flag}={value}" for flag, value in passed.items() if value is not None]
    command += (["--json"] if json and "--json" not in command else []) + (["--debug"] if debug else [])

    start: Starter = on_slurm.start_step
    if slurm:
        _submit(on_slurm.batch_script(command, num_hosts or 1, sbatch or (), max_restarts), dry_run, json)
        return
    if tpu:
        cloud = CloudTpu(tpu, _checked_zone(zone, command), kind, runtime_version, preemptible, wait)
        if dry_run:
            lines = [shlex.join(each) for each in cloud.commands(command)]
            print_json({"commands": lines}) if json else print_text("\n".join(lines))
            return
        _require("gcloud", "Install the Google Cloud CLI, and sign in.")
        say("Note", f"The TPU is billed until you run: {shlex.join(cloud.gcloud('delete', tpu))}")
        start = cloud.start
    elif ray:
        require_extra("ray", "ray")
        from meshwright.launch.ray_cluster import RayCluster

        start = RayCluster(ray, num_hosts, wait).start
    elif local:
        start = functools.partial(start_local, local)
    print_text("\n".join(supervise(start, command, max_restarts)))


def _checked_zone(zone: str | None, command: list[str]) -> str:
    if not zone:
        raise InputError("--tpu needs the TPU's zone.", "Add it, as in: --zone europe-west4-a")
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
    out = dict(itertools.pairwise(words)).get("--out", "gs://")
    if not out.startswith(("gs://", "/")):
        raise InputError(f"A run in {out} would be lost with the TPU.", "Give --out a gs:// bucket, or a shared mount.")
    return zone


def _require(program: str, fix: str) -> None:
    if not shutil.which(program):
        raise InputError(f"This needs {program}, which is not on the path.", fix)


def _submit(script: str, dry_run: bool, json: bool) -> None:
    if dry_run:
        print_json({"script": script}) if json else print_text(script, end="")
        return
    _require("sbatch", "Run it on the cluster's login node, or see the script with --dry-run.")
    job, path = on_slurm.submit(script)
    if json:
        print_json({"job": job, "script": path})
    else:
        print_text(f"Submitted {path} as job {job}. Its log is meshwright-{job}.log; to save and stop: scancel {job}")
