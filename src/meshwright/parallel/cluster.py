"""Finds out which of how many hosts this process is, from flags or from whatever started it. Imports no JAX."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError, MeshwrightError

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
    gpu: int | None = None  # Its own, where several processes share a machine.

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
    found = {} if complete else _slurm(variables) or _open_mpi(variables) or _pod(variables, machine)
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
    return Membership(coordinator, count, host_id, int(found["gpu"]) if found.get("gpu") else None)


def _slurm(variables: Mapping[str, str]) -> dict[str, str]:
    if not variables.keys() >= {"SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}:
        return {}
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables["SLURM_STEP_NODELIST"]).partition(",")[0]  # Of a[07-12],b.
    count = variables["SLURM_STEP_NUM_TASKS"]
    port = 20000 + int(variables.get("SLURM_JOB_ID", 0)) % 10000
    shares = variables.get("SLURM_STEP_NUM_NODES") != count and "," in variables.get("CUDA_VISIBLE_DEVICES", ",")
    gpu = variables.get("SLURM_LOCALID", "") if shares else ""
    return {"coordinator": f"{first}:{port}", "count": count, "index": variables["SLURM_PROCID"], "gpu": gpu}


def _open_mpi(variables: Mapping[str, str]) -> dict[str, str]:
    if "OMPI_COMM_WORLD_SIZE" not in variables:
        return {}
    count = variables["OMPI_COMM_WORLD_SIZE"]
    here = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    gpu = variables.get("OMPI_COMM_WORLD_LOCAL_RANK", "") if here != "1" else ""
    found = {"count": count, "index": variables["OMPI_COMM_WORLD_RANK"], "gpu": gpu}
    # Open MPI 4 tells where mpirun runs, which is usually with rank 0. Version 5 does not.
    launcher = re.search(r"tcp://([\d.]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    name = "127.0.0.1" if here == count else launcher and launcher[1]
    return found | ({"coordinator": f"{name}:{POD_PORT}"} if name else {})


def _pod(variables: Mapping[str, str], machine: Machine) -> dict[str, str]:
    """Kubernetes puts a slice's hosts in variables; on a TPU VM they are in the instance's metadata."""
    if not machine.has_tpu or variables.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # That uses one host of a pod alone.
        return {}
    names = variables.get("TPU_WORKER_HOSTNAMES", "").split(",")
    index = variables.get("TPU_WORKER_ID", "0")
    if not names[0] and "TPU_SKIP_MDS_QUERY" not in variables:
        names = [each.rpartition(":")[2] for each in _metadata("worker-network-endpoints", variables).split(",")]
        index = _metadata("agent-worker-number", variables)
    first = variables.get("MEGASCALE_COORDINATOR_ADDRESS", names[0]).partition(":")[0]
    count = len(names) * int(variables.get("MEGASCALE_NUM_SLICES", 1))
    place = int(index) + len(names) * int(variables.get("MEGASCALE_SLICE_ID", 0))
    return {"coordinator": f"{first}:{POD_PORT}", "count": str(count), "index": str(place)}


def _metadata(key: str, variables: Mapping[str, str]) -> str:
    import urllib.request  # Every command imports this module, and few need that.

    server = variables.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/{key}"
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers={"Metadata-Flavor": "Google"}), timeout=10) as reply:
            return reply.read().decode()
    except OSError as error:
        raise MeshwrightError(
            f"This TPU VM's metadata does not say which pod it is in: {error}.",
            "Give --num-hosts 1, or --coordinator, --num-hosts and --host-id.",
        ) from error
