"""Finds out which of how many hosts this process is, from flags or from whatever started it. Imports no JAX."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError
from meshwright.parallel.pod import find_place

# Each flag, and the variable that it sets.
VARIABLES = {
    flag: f"MESHWRIGHT_{flag[2:].upper().replace('-', '_')}"
    for flag in ("--coordinator", "--num-hosts", "--host-id", "--join-timeout", "--hang-timeout", "--job-id")
}
POD_PORT = 8482
MOST_HOSTS = 8192


@dataclass(frozen=True)
class Membership:
    coordinator: str
    num_hosts: int
    host_id: int
    gpus: tuple[int, ...] | None = None  # Its own, where several processes share a machine.

    @property
    def address(self) -> tuple[str, int]:
        name, _, port = self.coordinator.rpartition(":")
        return name.strip("[]"), int(port)


def job_id() -> str | None:
    """What `launch` calls its job. It is the same at each restart."""
    return os.environ.get(VARIABLES["--job-id"]) or None


def number(flag: str, default: int | None = None, variables: Mapping[str, str] = os.environ) -> int:
    text = variables.get(VARIABLES[flag], "").strip() or str(default)
    if text == "None":
        raise InputError(f"{flag} is missing.", "Give --coordinator, --num-hosts and --host-id together.")
    if not re.fullmatch(r"[0-9]{1,7}", text) or (flag != "--host-id" and not int(text)):
        raise InputError(f"{flag} is {text[:40]!r}.", "Give it a positive whole number.")
    return int(text)


def find_membership(variables: Mapping[str, str], machine: Machine) -> Membership | None:
    """None for a process on its own. Flags override what is found."""
    given = {flag for flag, name in VARIABLES.items() if variables.get(name)}
    if "--num-hosts" in given and number("--num-hosts", None, variables) == 1:
        return None
    complete = given >= {"--coordinator", "--num-hosts", "--host-id"}
    found = {} if complete else _slurm(variables, machine) or _open_mpi(variables, machine) or _pod(variables, machine)
    if not given & {"--coordinator", "--num-hosts", "--host-id"} and int(found.get("count", 1)) == 1:
        return None
    coordinator = variables.get(VARIABLES["--coordinator"], "").strip() or found.get("coordinator", "")
    if not re.fullmatch(r"\S+:[0-9]{1,5}", coordinator) or not 0 < int(coordinator.rpartition(":")[2]) < 2**16:
        raise InputError(f"The coordinator is {coordinator!r}.", "Give host 0's address: --coordinator 10.0.0.2:8482")
    index = found.get("index") or variables.get("JOB_COMPLETION_INDEX")  # Of an indexed Kubernetes Job.
    count = number("--num-hosts", int(found["count"]) if "count" in found else None, variables)
    host_id = number("--host-id", int(index) if index else None, variables)
    if not host_id < count <= MOST_HOSTS:
        raise InputError(f"There is no host {host_id} of {count}.", f"Count from 0, and up to {MOST_HOSTS:,} hosts.")
    gpus = tuple(map(int, found["gpus"].split(","))) if found.get("gpus") else None
    return Membership(coordinator, count, host_id, gpus)


def _slurm(variables: Mapping[str, str], machine: Machine) -> dict[str, str]:
    if not variables.keys() >= {"SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}:
        return {}
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables["SLURM_STEP_NODELIST"]).partition(",")[0]  # Of a[07-12],b.
    count = variables["SLURM_STEP_NUM_TASKS"]
    port = 20000 + int(variables.get("SLURM_JOB_ID", 0)) % 10000
    tasks_per_node = math.ceil(int(count) / int(variables.get("SLURM_STEP_NUM_NODES", 1)))
    gpus = _own_gpus(variables, machine, variables.get("SLURM_LOCALID", ""), tasks_per_node)
    return {"coordinator": f"{first}:{port}", "count": count, "index": variables["SLURM_PROCID"], "gpus": gpus}


def _open_mpi(variables: Mapping[str, str], machine: Machine) -> dict[str, str]:
    if "OMPI_COMM_WORLD_SIZE" not in variables:
        return {}
    count = variables["OMPI_COMM_WORLD_SIZE"]
    here = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    gpus = _own_gpus(variables, machine, variables.get("OMPI_COMM_WORLD_LOCAL_RANK", ""), int(here))
    found = {"count": count, "index": variables["OMPI_COMM_WORLD_RANK"], "gpus": gpus}
    # Open MPI 4 tells where mpirun runs, which is usually with rank 0. Version 5 does not.
    launcher = re.search(r"tcp://([\d.]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    name = "127.0.0.1" if here == count else launcher and launcher[1]
    return found | ({"coordinator": f"{name}:{POD_PORT}"} if name else {})


def _pod(variables: Mapping[str, str], machine: Machine) -> dict[str, str]:
    place = find_place(variables, machine)
    if place is None:
        return {}
    return {"coordinator": f"{place.first_host}:{POD_PORT}", "count": str(place.num_hosts), "index": str(place.host_id)}


def _own_gpus(variables: Mapping[str, str], machine: Machine, place: str, num_sharing: int) -> str:
    """An equal part of the GPUs that several processes on one machine all see."""
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    num_visible = len(machine.gpu_files if listed is None else listed.split(","))
    is_bound = "SLURM_GPUS_PER_TASK" in variables or num_visible < int(variables.get("SLURM_GPUS_ON_NODE", 0))
    if num_sharing == 1 or num_visible == 1 or is_bound or not place:
        return ""
    share = max(1, num_visible // num_sharing)
    return ",".join(str(int(place) * share + each) for each in range(share))
