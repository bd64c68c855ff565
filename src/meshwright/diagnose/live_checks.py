"""Imports each framework for real, and has JAX compute on its devices."""

import dataclasses
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from meshwright.diagnose.catalogue import Finding
from meshwright.diagnose.checkup import Environment, Fault
from meshwright.diagnose.explain import explain_text
from meshwright.diagnose.machine import Machine
from meshwright.diagnose.machine_checks import cuda_extra
from meshwright.diagnose.package_checks import JAX_LIBRARIES, OTHER_FRAMEWORKS, jax_pins, known
from meshwright.diagnose.probing import Probed, run_probe
from meshwright.diagnose.releases import table

_SIMULATED = "--xla_force_host_platform_device_count"
_SHOWN_LINES = 6


def _variables(given: Mapping[str, str], machine: Machine) -> dict[str, str]:
    variables = {**given, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if _SIMULATED not in given.get("XLA_FLAGS", ""):  # So that a CPU, too, has something to reduce over.
        variables["XLA_FLAGS"] = f"{given.get('XLA_FLAGS', '')} {_SIMULATED}=4".strip()
    if not machine.has_tpu:  # Or libtpu asks the cloud's metadata server, and waits.
        variables |= {"TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}
    return variables


def check_live(
    environment: Environment, machine: Machine, variables: Mapping[str, str], limit_s: float, compute: bool
) -> tuple[list[Fault], dict[str, Any] | None]:
    """The faults, and the devices that computed."""
    present = [name for name in ("jax", *JAX_LIBRARIES, *OTHER_FRAMEWORKS) if name in environment.origins]
    # torch matters here only under torch_xla, and Keras only over TensorFlow.
    present = [name for name in present if {"torch": "torch_xla", "keras": "tensorflow"}.get(name, name) in present]
    groups = [
        (
            ["jax", *(["arithmetic"] if compute else []), *(name for name in present if name in JAX_LIBRARIES)]
            if "jax" in present
            else []
        ),
        *([name for name in present if name in pair] for pair in (("tensorflow", "keras"), ("torch", "torch_xla"))),
    ]

    def probe(steps: list[str]) -> Probed:
        arguments = [str(limit_s), *steps]
        return run_probe([environment.executable], arguments, _variables(variables, machine), limit_s * len(steps) + 5)

    with ThreadPoolExecutor(len(groups)) as pool:
        probes = list(pool.map(probe, filter(None, groups)))
    faults = [fault for probed in probes for fault in _failures(probed, environment, limit_s)]
    devices = next((each for probed in probes for each in probed.results if each.get("passed") == "arithmetic"), None)
    if devices:
        faults += _judge(devices, probes[0].log, environment, machine, variables)
    return faults, devices


def _failures(probed: Probed, environment: Environment, limit_s: float) -> Iterator[Fault]:
    for result in probed.results:
        if "failed" in result:
            yield _raised(result["failed"], result["traceback"], probed.log, environment)
            if result["failed"] in JAX_LIBRARIES:  # Those after it import it, and would fail alike.
                return
    if step := probed.unfinished:
        yield _ended(step, probed, environment, limit_s)


def _doing(step: str) -> str:
    return "Starting JAX's devices" if step == "arithmetic" else f"import {step}"


def _reinstall(step: str, environment: Environment) -> str:
    if step in ("jax", "arithmetic"):
        return environment.pip("install", ["--force-reinstall", *jax_pins(environment)])
    package = {**JAX_LIBRARIES, **OTHER_FRAMEWORKS}[step]
    return environment.pip(
        "install",
        ["--force-reinstall", "--no-deps", f"{package}=={environment.versions[package]}"]
        if package in environment.versions
        else [package],
    )


def _specific(log: str, environment: Environment) -> list[Finding]:
    """Without an answer by family alone, which would only send the user back to `doctor`."""
    explanation = explain_text(log, environment)
    return [each for each in explanation.findings if each.command or not explanation.error]


def _raised(step: str, traceback: str, log: str, environment: Environment) -> Fault:
    last = traceback.strip().splitlines()[-1][:400]
    findings = _specific(traceback, environment) or _specific(f"{log}\n{traceback}", environment)
    if not findings:
        evidence = traceback.strip().splitlines()[-_SHOWN_LINES:]
        cause = "The cause is not one that is known."
        fix = "If the files are damaged, installing them again mends it."
        return Fault(
            "import-failed", "error", f"{_doing(step)} fails", cause, fix, evidence, _reinstall(step, environment)
        )
    finding = findings[0]
    fault = Fault(finding.id, "error", finding.title, finding.cause, finding.fix, [f"{_doing(step)} fails: {last}"])
    if step in JAX_LIBRARIES and finding.id in ("removed-jax-api", "jax-too-old", "jax-signature-changed"):
        return _from_different_years(fault, step, environment, finding.command)
    if finding.id == "package-missing":
        distribution = "jax" if step == "arithmetic" else {**JAX_LIBRARIES, **OTHER_FRAMEWORKS}.get(step, step)
        if distribution in environment.versions:
            return dataclasses.replace(
                fault, command=environment.pip("install", [f"{distribution}=={environment.versions[distribution]}"])
            )
    return dataclasses.replace(fault, command=finding.command)


def _from_different_years(fault: Fault, step: str, environment: Environment, pinned: str | None) -> Fault:
    """Without pins from the tables, the installer finds the newest releases that accept this JAX."""
    versions = environment.versions
    libraries = [name for name in JAX_LIBRARIES.values() if name in versions]
    evidence = [
        *fault.evidence,
        *(f"{name} {versions[name]} is installed" for name in ("jax", *libraries) if name in versions),
    ]
    date = table("jax_releases").get(versions.get("jax", ""), {}).get("date")
    if fault.id == "jax-too-old":
        words = ["--upgrade", "jax", "jaxlib"]
        fix = f"Upgrade JAX, or install the {step} of {date or 'its time'}."
    else:
        words = ["--upgrade", *libraries, *jax_pins(environment)]
        fix = "Upgrade the libraries, and keep this JAX."
    title = f"{step} and JAX are from different times"
    return dataclasses.replace(
        fault,
        title=title,
        fix="Run the command." if pinned else fix,
        evidence=evidence,
        command=pinned or environment.pip("install", words),
    )


def _ended(step: str, probed: Probed, environment: Environment, limit_s: float) -> Fault:
    lines = [
        line.strip()
        for line in probed.log.splitlines()
        if line.strip() and "<frozen" not in line and "<string>" not in line
    ]
    start = next(
        (index for index, line in enumerate(lines) if line.startswith(("Timeout (", "Fatal Python"))),
        max(0, len(lines) - _SHOWN_LINES),
    )
    evidence = [line[:300] for line in lines[max(0, start - 1) : start + _SHOWN_LINES]]
    findings = [each for each in _specific(probed.log, environment) if each.id not in ("crash", "cpu-fallback")]
    how = "hangs" if probed.hung else "crashes"
    if probed.status == -signal.SIGILL:
        return known(
            "cpu-lacks-instructions", [f"{_doing(step)} dies of SIGILL, an illegal instruction", *evidence], None
        )
    if findings:
        first = findings[0]
        return Fault(first.id, "error", first.title, first.cause, first.fix, [f"{_doing(step)} {how}", *first.evidence])
    if probed.hung:
        cause = (
            f"It did not finish in {limit_s:g} seconds. On a pod, devices start only when every host runs a program."
        )
        fix = "Run this on all of a pod's hosts at once, or allow more with --timeout. If the files are damaged:"
        return Fault("hang", "error", f"{_doing(step)} hangs", cause, fix, evidence, _reinstall(step, environment))
    status = probed.status or 0
    ending = f"the signal {signal.Signals(-status).name}" if -status in signal.valid_signals() else f"status {status}"
    cause = f"It ended with {ending}, and no exception. A compiled library is damaged, or does not fit the others."
    return Fault(
        "crash", "error", f"{_doing(step)} crashes", cause, "Install it again.", evidence, _reinstall(step, environment)
    )


def _judge(
    devices: Mapping[str, Any], log: str, environment: Environment, machine: Machine, variables: Mapping[str, str]
) -> Iterator[Fault]:
    if devices["error"]:
        cause = "A sharded product of small integers, which is exact, came out wrong: a link or a device is faulty."
        evidence = [f"it is off by {devices['error']}"]
        fix = "On GPUs, try without direct transfers between them:"
        yield Fault(
            "wrong-arithmetic",
            "error",
            "The devices compute wrongly",
            cause,
            fix,
            evidence,
            "export NCCL_P2P_DISABLE=1",
        )
    chosen = "cpu" in (variables.get("JAX_PLATFORMS"), variables.get("JAX_PLATFORM_NAME"))
    hidden = machine.accelerator == "gpu" and variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if machine.accelerator and devices["platform"] == "cpu" and not (chosen or hidden):
        evidence = [f"this machine has a {machine.accelerator.upper()}, and JAX computed on the CPU"]
        if findings := [each for each in _specific(log, environment) if each.id != "cpu-fallback"]:
            first = findings[0]
            yield Fault(first.id, "error", first.title, first.cause, first.fix, [*evidence, *first.evidence])
        else:
            extra = "tpu" if machine.accelerator == "tpu" else cuda_extra(machine)
            yield known("cpu-fallback", evidence, environment.pip("install", jax_pins(environment, extra)))
