"""Where a TPU host stands in its pod. Kubernetes says so in variables, and a TPU VM in its metadata. Imports no JAX."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError, MeshwrightError

_CHIP_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}


class Place(NamedTuple):
    """Over all the slices of the job."""

    first_host: str
    num_hosts: int
    host_id: int


def find_place(variables: Mapping[str, str], machine: Machine) -> Place | None:
    """None off a TPU, and on a host that is set to work alone."""
    if not machine.has_tpu or variables.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        return None
    settings = dict(variables)
    if listed := _listed_hosts(variables):
        names = [each.strip().partition(":")[0] for each in listed.split(",")]
        index = variables.get("TPU_WORKER_ID", "0")
    elif "TPU_SKIP_MDS_QUERY" not in variables:
        names = [each.rpartition(":")[2] for each in _metadata("worker-network-endpoints", variables).split(",")]
        index = _metadata("agent-worker-number", variables)
        settings = dict(re.findall(r"^(\w+): *'?(.*?)'?$", _metadata("tpu-env", variables), re.MULTILINE)) | settings
    else:
        return None
    first_host = (settings.get("MEGASCALE_COORDINATOR_ADDRESS") or names[0]).partition(":")[0]
    num_slices = int(settings.get("MEGASCALE_NUM_SLICES") or 1)
    slice_id = int(settings.get("MEGASCALE_SLICE_ID") or 0)
    return Place(first_host, len(names) * num_slices, int(index or 0) + len(names) * slice_id)


def settings_to_work_alone(variables: Mapping[str, str], machine: Machine) -> dict[str, str]:
    """Without them, libtpu on one host of a pod waits for all the others."""
    with contextlib.suppress(MeshwrightError):  # Then libtpu cannot find the others either, and says so itself.
        place = None if "TPU_PROCESS_BOUNDS" in variables else find_place(variables, machine)
        if place and place.num_hosts > 1:
            chips = _CHIP_BOUNDS.get(machine.num_tpu_chips or len(machine.tpu_files), _CHIP_BOUNDS[4])
            # libtpu has called a process a host, and a TPU VM's image may set either name.
            return {
                "TPU_PROCESS_BOUNDS": "1,1,1",
                "TPU_HOST_BOUNDS": "1,1,1",
                "TPU_CHIPS_PER_PROCESS_BOUNDS": chips,
                "TPU_CHIPS_PER_HOST_BOUNDS": chips,
            }
    return {}


def _listed_hosts(variables: Mapping[str, str]) -> str:
    """In JAX's order of preference."""
    if file := variables.get("TPU_PROCESS_ADDRESSES_PATH"):
        try:
            return Path(file).read_text(encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"TPU_PROCESS_ADDRESSES_PATH names {file}, which cannot be read: {error.strerror}.",
                "Correct that variable, or unset it.",
            ) from error
    return variables.get("TPU_PROCESS_ADDRESSES") or variables.get("TPU_WORKER_HOSTNAMES", "")


def _metadata(key: str, variables: Mapping[str, str]) -> str:
    """Empty if the VM has no such attribute."""
    import urllib.request  # Every command imports this module, and few need that.

    server = variables.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/{key}"
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers={"Metadata-Flavor": "Google"}), timeout=10) as reply:
            return reply.read().decode()
    except OSError as error:
        if getattr(error, "code", None) == 404:
            return ""
        raise MeshwrightError(
            f"This TPU VM's metadata does not say which pod it is in: {error}.",
            "Give --num-hosts 1, or --coordinator, --num-hosts and --host-id.",
        ) from error
