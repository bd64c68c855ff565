"""`meshwright doctor`."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from meshwright import __version__
from meshwright.cli import options
from meshwright.cli.output import Failed, print_json, print_text
from meshwright.diagnose.secrets import redactor, without_home
from meshwright.errors import InputError, MeshwrightError
from meshwright.io.terminal import counted

if TYPE_CHECKING:
    from meshwright.diagnose.doctor import Checkup
    from meshwright.selftest.checks import Check

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}


def doctor(
    python: Annotated[str | None, Option(metavar="PATH", help="Another interpreter or environment to examine.")] = None,
    report: Annotated[bool, Option("--report", help="Print a bug report, with secrets removed.")] = False,
    selftest: Annotated[
        bool, Option("--selftest", help="Also check and time every kernel here. It takes a few minutes.")
    ] = False,
    timeout: Annotated[float, Option(min=1, max=3600, metavar="SECONDS", help="For each import or test.")] = 30,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Check this machine's JAX, TensorFlow and PyTorch/XLA, and say how to mend them. Changes nothing."""
    from meshwright.diagnose.doctor import examine, find_python
    from meshwright.diagnose.machine import Machine

    if selftest and python:
        raise InputError("--selftest runs in Meshwright's own environment.", "Leave out --python.")
    variables = dict(os.environ)
    if platform is not None:
        if platform.lower() not in _PLATFORMS:
            raise InputError(f"There is no platform {platform!r}.", "Choose from: cpu, gpu, tpu.")
        variables["JAX_PLATFORMS"] = _PLATFORMS[platform.lower()]
    checkup = examine(find_python(python), timeout, Machine(), variables)
    failed = any(each.severity == "error" for each in checkup.findings)
    checks = _selftest(platform, cpu_devices) if selftest else iter(())
    if json:
        results = list(checks)
        failed |= not all(each.passed for each in results)
        more = {"selftest": list(map(_as_json, results))} if selftest else {}
        print_json({"ok": not failed, **dataclasses.asdict(checkup), **more})
    elif report or selftest:
        text = "\n".join(line for line, _ in _lines(checkup, with_variables=True))
        print_text(f"## Environment, from Meshwright {__version__}\n\n```text\n{_shareable(text)}\n```")
        failed |= selftest and not _print_selftest(checks)
    else:
        for line in _lines(checkup, with_variables=False):
            print_text(line)
    if failed:
        raise Failed


def _shareable(text: str) -> str:
    return without_home(text.replace("```", "'''"))


def _selftest(platform: str | None, cpu_devices: int | None) -> Iterator["Check"]:
    """JAX starts only now, as a TPU serves one process at a time, and the checks before this need it."""
    from meshwright.parallel.devices import find_hardware
    from meshwright.selftest.checks import Check, run_checks

    redact = redactor(os.environ)
    try:
        hardware = find_hardware(platform, cpu_devices)
    except MeshwrightError as error:
        yield Check("devices", False, redact(error.problem))
        return
    yield Check("devices", True, str(hardware))
    for check in run_checks(hardware):
        yield dataclasses.replace(check, result=redact(check.result))


def _as_json(check: "Check") -> dict[str, Any]:
    return dataclasses.asdict(check) | ({"difference": None} if check.difference == math.inf else {})


def _print_selftest(checks: Iterator["Check"]) -> bool:
    """Each line is printed as soon as it is known, since a bad kernel may end the process. True if all pass."""
    print_text("\n## Self-test\n\n```text")
    verdicts = []
    for check in checks:
        print_text(_shareable(f"{'ok' if check.passed else 'FAILED':<8}{check.name:<34}{check.result}"))
        verdicts.append(check.passed)
    print_text(f"\n{sum(verdicts)} of {len(verdicts)} passed.\n```")
    return all(verdicts)


def _lines(checkup: "Checkup", with_variables: bool) -> list[tuple[str, str]]:
    """Each with its style."""
    facts = [
        ("Python", " ".join(filter(None, (checkup.python_version, "at", checkup.python))).removeprefix("at ")),
        ("Machine", checkup.system and f"{checkup.system}; {checkup.hardware}"),
        ("Packages", ", ".join(f"{name} {version}" for name, version in checkup.packages.items())),
        ("Computed", checkup.computed and f"a sharded matmul and all-reduce on {checkup.computed}"),
        ("Kernels", checkup.cpu_kernels and f"on the CPU, {checkup.cpu_kernels}"),
        *(("Variable", f"{name}={value}") for name, value in checkup.variables.items() if with_variables),
        *(("Note", note) for note in checkup.notes),
    ]
    lines = [(f"{topic:<11}{text}", "") for topic, text in facts if text]
    for each in checkup.findings:
        lines += [
            (
                f"\n{each.severity.capitalize()}: {each.title} [{each.id}]",
                "bold red" if each.severity == "error" else "bold yellow",
            )
        ]
        lines += [(f"  | {line}", "dim") for line in each.evidence]
        lines += [(f"  Cause: {each.cause}", ""), (f"  Fix: {each.fix}", "")]
        lines += [(f"    {each.command}", "bold")] if each.command else []
    return [*lines, (f"\n{counted(len(checkup.findings), 'finding')}." if checkup.findings else "\nAll is well.", "")]
