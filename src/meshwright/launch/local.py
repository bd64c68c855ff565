"""Hosts that are processes on this machine."""

import os
from collections.abc import Iterator, Sequence

from meshwright.diagnose.machine import Machine
from meshwright.errors import InputError
from meshwright.launch.process import Process, free_port, host_flags, start_host


def start_local(num_hosts: int, command: Sequence[str]) -> Iterator[tuple[int, Process]]:
    """The machine's GPUs are divided among them."""
    machine = Machine()
    coordinator = f"127.0.0.1:{free_port()}"
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(machine.gpu_files)))))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or any(
        word.startswith("--cpu-devices") or word.lower().removeprefix("--platform=") == "cpu" for word in command
    )
    gpus = [] if on_cpu or not machine.gpu_files else [each for each in listed.split(",") if each not in ("", "-1")]
    if len(gpus) % num_hosts or (machine.has_tpu and not on_cpu and num_hosts > 1):
        raise InputError(
            f"This machine's {'GPUs' if gpus else 'TPU'} cannot be divided among {num_hosts} processes.",
            "One process uses them all without launch. To rehearse on the CPU, add --platform cpu.",
        )
    share = len(gpus) // num_hosts
    for index in range(num_hosts):
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * share :][:share])} if gpus else {}
        yield index, start_host([*command, *host_flags(coordinator, num_hosts, index)], variables)
