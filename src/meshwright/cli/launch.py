"""`meshwright launch`."""

import functools
import itertools
import shlex
import shutil
from typing import Annotated

from typer import Argument, Context, Option

from meshwright.cli import options
from meshwright.cli.main import check_arguments
from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError, require_extra
from meshwright.io.terminal import say
from meshwright.io.variables import exported
from meshwright.launch import slurm as on_slurm
from meshwright.launch.bundle import check_files, names_in_command
from meshwright.launch.cloud_tpu import CloudTpu
from meshwright.launch.local import start_local
from meshwright.launch.secrets import check_hub_access, read_secrets
from meshwright.launch.supervisor import Starter, supervise
from meshwright.launch.tpu_node import TpuNode
from meshwright.parallel.cluster import MOST_HOSTS

_TPU = "Cloud TPU"
_QUEUED_WAIT_S = 24 * 3600
_EXAMPLE = "meshwright launch --local 2 -- finetune MODEL DATA --out RUN"


def launch(
    context: Context,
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
    spot: Annotated[
        bool, Option("--spot", help="Create it as Spot, and replace it when preempted.", rich_help_panel=_TPU)
    ] = False,
    preemptible: Annotated[
        bool, Option("--preemptible", help="As --spot, for the kind that lasts a day at most.", rich_help_panel=_TPU)
    ] = False,
    queued: Annotated[bool, Option("--queued", help="Ask for it as a queued resource.", rich_help_panel=_TPU)] = False,
    gcloud: Annotated[
        list[str] | None,
        Option(metavar="OPTION", help="For creating it, such as --gcloud=--network=NAME.", rich_help_panel=_TPU),
    ] = None,
    secret: Annotated[list[str] | None, Option(metavar="NAME", help="Give the hosts this variable: HF_TOKEN.")] = None,
    max_restarts: Annotated[int, Option(min=0, help="How often to start again without a new checkpoint.")] = 3,
    wait: Annotated[
        float, Option(min=1, metavar="SECONDS", help="For Ray's nodes or the TPU. With --queued, a day by default.")
    ] = 900,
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
    if not tpu and (spot or queued or gcloud):
        raise InputError("--spot, --queued and --gcloud are for --tpu.", "Leave them out.")
    command = command[command[0] == "meshwright" :]
    if not {"train", "finetune", "eval"} & set(command):
        raise InputError("launch runs train, finetune or eval.", f"For example: {_EXAMPLE}")
    passed = {"--mesh": mesh, "--platform": platform, "--cpu-devices": cpu_devices}
    command += [f"{flag}={value}" for flag, value in passed.items() if value is not None]
    command += (["--json"] if json and "--json" not in command else []) + (["--debug"] if debug else [])

    if tpu or slurm:  # Before a wait in a queue, or a bill.
        check_arguments(command)
    secrets = read_secrets(secret or ())
    source = context.get_parameter_source("wait")
    if queued and source and source.name == "DEFAULT":
        wait = _QUEUED_WAIT_S

    start: Starter = on_slurm.start_step
    if slurm:
        flags = ["--max-restarts", str(max_restarts), *(f"--secret={name}" for name in secrets)]
        with exported(secrets):  # sbatch hands its environment to the job.
            _submit(on_slurm.batch_script(command, num_hosts or 1, sbatch or (), flags), dry_run, json)
        return
    if tpu:
        pricing = "spot" if spot else "preemptible" if preemptible else None
        request = tpu if queued else None
        node = TpuNode(tpu, _checked_zone(zone, command), kind, runtime_version, pricing, request, gcloud or ())
        cloud = CloudTpu(node, secrets, wait)
        check_files(command)
        if dry_run:
            lines = [shlex.join(each) for each in cloud.commands(command)]
            print_json({"commands": lines}) if json else print_text("\n".join(lines))
            say("Note", "The copies and the ssh calls are shown for the first host, and are made for each")
            return
        _require("gcloud", "Install the Google Cloud CLI, and sign in.")
        check_hub_access(names_in_command(command), secrets)
        say("Note", f"Once it exists, the TPU is billed until you run: {shlex.join(node.delete_command())}")
        start = cloud.start
    elif ray:
        require_extra("ray", "ray")
        from meshwright.launch.ray_cluster import RayCluster

        start = RayCluster(ray, num_hosts, secrets, wait).start
    elif local:
        start = functools.partial(start_local, local)
    with exported(secrets if local or srun else {}):
        print_text("\n".join(supervise(start, command, max_restarts, secrets)))


def _checked_zone(zone: str | None, command: list[str]) -> str:
    if not zone:
        raise InputError("--tpu needs the TPU's zone.", "Add it, as in: --zone europe-west4-a")
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
    out = dict(itertools.pairwise(words)).get("--out", "gs://")
    if not out.startswith(("gs://", "s3://", "/")):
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
        print_text(f"Submitted {path} as job {job}. Its log is meshwright-{job}.log.")
        print_text(f"To make it save and stop, run: {on_slurm.stop_command(job)}")
