"""Examines an environment from outside. It changes nothing, and stops no process but its own probes."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.diagnose.checkup import Environment, Fault
from meshwright.diagnose.live_checks import check_live
from meshwright.diagnose.machine import Machine
from meshwright.diagnose.machine_checks import check_machine
from meshwright.diagnose.package_checks import JAX_LIBRARIES, OTHER_FRAMEWORKS, WATCHED, check_packages
from meshwright.diagnose.probing import run_probe
from meshwright.diagnose.releases import newest_jax
from meshwright.diagnose.secrets import redactor
from meshwright.errors import InputError
from meshwright.native import build

_MODULES = ("jax", "jaxlib", "numpy", "pip", *JAX_LIBRARIES, *OTHER_FRAMEWORKS)
_LISTING_LIMIT_S = 30
_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_RELEVANT = re.compile(
    r"(JAX|XLA|TPU|LIBTPU|PJRT|XRT|CUDA|NCCL|TF(?!_CLI)|MEGASCALE|MESHWRIGHT|KERAS)_.*|LD_\w+|PYTHON(PATH|HOME)"
)


@dataclass(frozen=True)
class Checkup:
    python: str
    python_version: str | None = None
    system: str | None = None
    hardware: str | None = None
    packages: dict[str, str] = dataclasses.field(default_factory=dict)
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    computed: str | None = None  # On what the matmul and all-reduce ran.
    cpu_kernels: str | None = None  # Only of the environment that Meshwright runs in.
    notes: list[str] = dataclasses.field(default_factory=list)
    findings: list[Fault] = dataclasses.field(default_factory=list)  # The likeliest root first.


def find_python(given: str | None) -> str:
    """Takes an interpreter, or its environment's folder. A link is kept, or the environment would be left."""
    if given is None:
        return sys.executable
    path = Path(given).expanduser()
    places = [path / "bin/python", path / "Scripts/python.exe"] if path.is_dir() else [path]
    if found := next(filter(None, (shutil.which(str(each)) for each in places)), None):
        return str(Path(found).absolute())
    raise InputError(f"{given} is not a Python that can be run.", "Name an interpreter, or a virtual environment.")


def list_packages(python: str) -> Environment:
    """From their metadata. None of them is imported."""
    listed = run_probe([python], ["facts", "pip"], os.environ, _LISTING_LIMIT_S)
    if not listed.results:
        fix = shlex.join(["meshwright", "doctor", "--python", python])
        raise InputError(f"{python} could not list its packages.", f"See why with: {fix}")
    return Environment(listed.results[0])


def examine(python: str, limit_s: float, machine: Machine, variables: Mapping[str, str]) -> Checkup:
    listed = run_probe([python], ["facts", *_MODULES], variables, limit_s)
    if not listed.results:
        evidence = listed.log.strip().splitlines()[-4:] or [f"exit status {listed.status}"]
        cause = "It is older than Python 3.6, is broken, or finds a file here in place of a standard module."
        title = f"This Python {'hangs' if listed.hung else 'does not start'}"
        fix = "Make a new environment."
        return Checkup(
            python, findings=[Fault("python-broken", "error", title, cause, fix, evidence, "python3 -m venv .venv")]
        )
    environment = Environment(listed.results[0])
    faults = [*check_packages(environment), *check_machine(machine, environment, variables)]
    if not {"jax", "tensorflow", "torch"} & environment.origins.keys():
        cause = "This may not be the interpreter that you meant."
        evidence = [f"{python} finds no jax, tensorflow or torch"]
        faults.append(
            Fault(
                "nothing-installed",
                "error",
                "JAX is not installed",
                cause,
                "Name another with --python, or install it.",
                evidence,
                environment.pip("install", ["jax"]),
            )
        )
    held = any(each.id == "tpu-in-use" for each in faults)
    live, devices = check_live(environment, machine, variables, limit_s, compute=not held)
    notes, of_sudo = _other_interpreter(environment, variables, limit_s)
    checkup = Checkup(
        python=environment.executable,
        python_version=environment.python,
        system=f"{environment.system} {environment.machine}",
        hardware=_describe(machine),
        packages={name: environment.versions[name] for name in WATCHED if name in environment.versions},
        variables={name: value for name, value in sorted(variables.items()) if _RELEVANT.fullmatch(name)},
        computed=devices
        and f"{devices['count']} x {devices['kind']}" + (" (simulated)" if devices["platform"] == "cpu" else ""),  # type: ignore[arg-type]
        cpu_kernels=build.describe() if python == sys.executable and "jaxlib" in environment.versions else None,
        notes=[*notes, *_python_notes(environment)],
        findings=_merged([*faults, *of_sudo], live),
    )
    return _redacted(checkup, variables)


def _merged(predicted: list[Fault], observed: list[Fault]) -> list[Fault]:
    """A failure that was foreseen adds its evidence to that finding, which knows the repair."""
    merged = sorted(predicted, key=lambda each: each.severity != "error")
    for fault in observed:
        same = next((each for each in merged if each.id == fault.id), None)
        # A hidden module or a missing instruction fails in any number of ways.
        same = same or next(
            (each for each in merged if each.id in ("shadowed", "cpu-lacks-instructions") and each.severity == "error"),
            None,
        )
        if same:
            merged[merged.index(same)] = dataclasses.replace(
                same, severity="error", evidence=[*same.evidence, *fault.evidence]
            )
        else:
            merged.append(fault)
    return sorted(merged, key=lambda each: each.severity != "error")


def _describe(machine: Machine) -> str:
    if machine.accelerator == "gpu":
        return f"{len(machine.gpu_files)} x NVIDIA GPU, driver {machine.driver}"
    return f"{machine.num_tpu_chips or len(machine.tpu_files)} x TPU" if machine.has_tpu else "no GPU or TPU"


def _python_notes(environment: Environment) -> list[str]:
    newest = "jax" in environment.versions and newest_jax(environment.python)
    return [f"On Python {environment.python}, pip finds no JAX after {newest}."] if newest else []


def _other_interpreter(
    environment: Environment, variables: Mapping[str, str], limit_s: float
) -> tuple[list[str], list[Fault]]:
    """What sudo and services get: the system's Python without the user's packages. Under sudo, the reverse."""
    system = shutil.which("python3", path=_SUDO_PATH)
    caller = variables.get("SUDO_USER")
    home = Path(os.path.expanduser(f"~{caller}")) if caller else None  # noqa: PTH111
    if home and environment.executable.startswith(tuple(_SUDO_PATH.split(":"))):
        probed = run_probe(
            [environment.executable],
            ["facts"],
            {**variables, "HOME": str(home), "PYTHONUSERBASE": str(home / ".local")},
            limit_s,
        )
    elif system:
        probed = run_probe([system, "-I"], ["facts"], variables, limit_s)
    else:
        return [], []
    ours = environment.versions.get("jax")
    theirs = Environment(probed.results[0]).versions.get("jax") if probed.results else None
    if not theirs or theirs == ours:
        return [], []
    if not home:
        return [f"`sudo python3` and system services get {system} with jax {theirs}, not this environment."], []
    evidence = [f"under sudo, {environment.executable} finds jax {ours}", f"for {caller} it finds jax {theirs}"]
    cause = "sudo does not see the packages in your home folder."
    fix = "Run as yourself, or use a virtual environment by its full path."
    command = shlex.join(["sudo", "-u", str(caller), environment.executable])
    return [], [Fault("sudo-interpreter", "warning", "sudo gets another JAX", cause, fix, evidence, command)]


def _redacted(checkup: Checkup, variables: Mapping[str, str]) -> Checkup:
    redact = redactor(variables)
    findings = [dataclasses.replace(each, evidence=list(map(redact, each.evidence))) for each in checkup.findings]
    shown: Any = {name: redact(f"{name}={value}").partition("=")[2] for name, value in checkup.variables.items()}
    return dataclasses.replace(checkup, variables=shown, findings=findings)
