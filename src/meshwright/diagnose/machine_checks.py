"""Checks the hardware, its drivers and files, the disks, and the environment variables."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from meshwright.diagnose.checkup import Environment, Fault, within
from meshwright.diagnose.machine import OLDEST_DRIVERS, Machine
from meshwright.diagnose.package_checks import PLUGINS, jax_pins, known
from meshwright.io.terminal import memory_size

_LEAST_DISK_BYTES = 2**30
_LEAST_SHARED_BYTES = 2**28


def cuda_extra(machine: Machine) -> str:
    return "cuda13" if machine.driver and machine.runs_cuda_13 else "cuda12"


def _change_to_cuda_12(environment: Environment, build: str) -> str:
    removal = environment.pip("uninstall", [name for name in PLUGINS if build in name])
    return f"{removal} && {environment.pip('install', jax_pins(environment, 'cuda12'))}"


def _tpu(machine: Machine) -> Iterator[Fault]:
    files = machine.tpu_files
    lock = machine.root / "tmp/libtpu_lockfile"
    if machine.num_tpu_chips and not files:
        cause = "The chips are on the bus, and their driver is not loaded or this container was not given them."
        fix = "Start the container with --privileged, or the VM with a TPU runtime image."
        yield Fault(
            "tpu-files-missing", "error", "The TPU has no device files", cause, fix, ["no /dev/accel* or /dev/vfio/N"]
        )
    if denied := [each for each in files if not machine.may_use(each)]:
        evidence = [
            f"{each} has mode {each.stat().st_mode & 0o777:o} and owner {each.stat().st_uid}" for each in denied
        ]
        cause = f"This user ({machine.user}) may not read and write them. No other process is the reason."
        command = shlex.join(["sudo", "chmod", "a+rw", *map(str, denied)])
        yield Fault(
            "tpu-device-denied",
            "error",
            "The TPU's device files are closed to this user",
            cause,
            "Give access.",
            evidence,
            command,
        )
    holders = machine.holders([*files, lock] if files else [])
    if holders:
        evidence = [f"process {pid} has the TPU open: {command}" for pid, command in holders.items()]
        evidence += [f"{lock} exists"] if lock.exists() else []
        fault = known("tpu-in-use", evidence, f"kill {' '.join(map(str, holders))}")
        yield replace(fault, fix="Let it finish, or if it is no longer wanted, stop it.")
    elif files and lock.exists():
        evidence = [
            f"{lock} exists, owned by user {lock.stat().st_uid}",
            "no process that this user can see holds the TPU",
        ]
        yield known("tpu-lock-file", evidence, f"sudo rm {shlex.quote(str(lock))}", "warning")


def _gpu(machine: Machine, environment: Environment) -> Iterator[Fault]:
    builds = sorted({name.split("-")[1] for name in PLUGINS if name in environment.versions})
    builds = builds or [name for name in OLDEST_DRIVERS if f"+{name}" in environment.versions.get("jaxlib", "")]
    if builds and machine.num_gpu_cards and not machine.driver:
        cause = "The card is on the bus, and no driver has claimed it."
        evidence = ["no /proc/driver/nvidia/version"]
        fix = "Install NVIDIA's driver and reboot. On Ubuntu:"
        yield Fault(
            "driver-missing",
            "error",
            "The NVIDIA driver is not loaded",
            cause,
            fix,
            evidence,
            "sudo ubuntu-drivers install",
        )
    if builds and machine.driver and not within(machine.driver, f">={OLDEST_DRIVERS[builds[-1]]}"):
        evidence = [f"the driver is {machine.driver}", f"{builds[-1]} needs {OLDEST_DRIVERS[builds[-1]]} or later"]
        command = None
        if within(machine.driver, f">={OLDEST_DRIVERS['cuda12']}"):
            command = _change_to_cuda_12(environment, builds[-1])
        yield known("driver-too-old", evidence, command)
    elif "cuda13" in builds and machine.gpus_predate_turing:
        evidence = ["the GPU is from before Turing", "cuda13 needs compute capability 7.5 or later"]
        yield known("gpu-unsupported", evidence, _change_to_cuda_12(environment, "cuda13"))


def _room(machine: Machine) -> Iterator[Fault]:
    disks = {
        folder.stat().st_dev: folder
        for folder in (Path(tempfile.gettempdir()), Path.home(), Path.cwd())
        if folder.exists()
    }
    for folder in disks.values():
        if (free := shutil.disk_usage(folder).free) < _LEAST_DISK_BYTES:
            fault = known("disk-full", [f"{folder} has {memory_size(free)} free"], None, "warning")
            yield replace(fault, command=f"du -xh --max-depth=2 {shlex.quote(str(folder))} | sort -h | tail")
    shared = machine.root / "dev/shm"
    if (
        len(machine.gpu_files) > 1
        and shared.exists()
        and (free := shutil.disk_usage(shared).free) < _LEAST_SHARED_BYTES
    ):
        fault = known("shared-memory-full", [f"{shared} has {memory_size(free)} free"], None, "warning")
        yield replace(fault, command="sudo mount -o remount,size=16g /dev/shm")


def _variables(machine: Machine, environment: Environment, variables: Mapping[str, str]) -> Iterator[Fault]:
    def value(name: str) -> str:
        return variables.get(name, "").strip().lower()

    found = machine.accelerator
    switched_on = ("1", "true", "yes", "on")
    libraries = [
        Path(each) for each in variables.get("LD_LIBRARY_PATH", "").split(":") if each and "-packages" not in each
    ]
    has_own_cuda = any(name.startswith("nvidia-cudnn") for name in environment.versions)
    misleading = [
        *(
            (name, found and value(name) == "cpu", f"keeps JAX off the {str(found).upper()}")
            for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
        ),
        *(
            (
                "JAX_PLATFORMS",
                found != kind and any(map(value("JAX_PLATFORMS").startswith, names)),
                f"asks for a {kind.upper()}, and there is none",
            )
            for kind, names in (("gpu", ("cuda", "gpu")), ("tpu", ("tpu",)))
            if environment.system == "Linux" and not (machine.root / "dev/dxg").exists()
        ),
        (
            "CUDA_VISIBLE_DEVICES",
            found == "gpu" and variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
            "hides every GPU",
        ),
        (
            "LD_LIBRARY_PATH",
            found == "gpu" and has_own_cuda and any(any(each.glob("libcu[bds][lnpo]*.so*")) for each in libraries),
            "puts another CUDA's libraries before those that pip installed",
        ),
        (
            "TPU_PROCESS_ADDRESSES",
            value("TPU_PROCESS_ADDRESSES") == "local" and "torch-xla" in environment.versions,
            "breaks torch_xla's spawn",
        ),
        (
            "TPU_LIBRARY_PATH",
            value("TPU_LIBRARY_PATH") and not Path(variables["TPU_LIBRARY_PATH"]).exists(),
            "names no file",
        ),
        (
            "XRT_TPU_CONFIG",
            value("XRT_TPU_CONFIG") and within(environment.versions.get("torch-xla", "0"), ">=2.1"),
            "selects a runtime that torch_xla has dropped",
        ),
        *(
            (name, value(name) in switched_on, "is for debugging, and makes JAX far slower")
            for name in ("JAX_DISABLE_JIT", "JAX_DEBUG_NANS")
        ),
    ]
    for name, applies, effect in misleading:
        if applies:
            evidence = [f"{name}={variables[name]}"]
            fix = "Unless that is meant, unset it, here and in your shell's start-up files."
            yield Fault(
                "misleading-variable",
                "warning",
                f"{name} {effect}",
                "It is set in this shell.",
                fix,
                evidence,
                f"unset {name}",
            )


def check_machine(machine: Machine, environment: Environment, variables: Mapping[str, str]) -> list[Fault]:
    faults = [
        *_tpu(machine),
        *_gpu(machine, environment),
        *_variables(machine, environment, variables),
        *_room(machine),
    ]
    if machine.cpu_flags and "avx" not in machine.cpu_flags:
        faults.insert(0, known("cpu-lacks-instructions", ["/proc/cpuinfo does not list AVX"], None))
    return faults
