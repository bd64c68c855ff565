"""`meshwright explain`."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.diagnose.catalogue import AREAS, Finding, causes
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.explain import Explanation
from meshwright.diagnose.explain import explain as explain_log
from meshwright.diagnose.skew import OF_VERSIONS
from meshwright.errors import InputError, first_line, suggest


def explain(
    log: Annotated[
        str | None, Argument(metavar="[LOG | - | ID]", help="A log file, - for standard input, or a cause's id.")
    ] = None,
    list_causes: Annotated[bool, Option("--list", help="List the known causes.")] = False,
    python: Annotated[
        str | None,
        Option(metavar="PATH", help="The interpreter or virtual environment that failed, for exact versions and pins."),
    ] = None,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Find the root cause in the log of a JAX, TensorFlow or PyTorch/XLA program. Works offline."""
    if list_causes:
        _print_list(json)
        return
    if log and log.lower() in causes() and not Path(log).is_file():
        explanation = Explanation([causes()[log.lower()].finding()])
    else:
        environment = _environment_of(python) if python else None
        with _opened(log) as file:
            explanation = explain_log(file, environment)
    if json:
        print_json(dataclasses.asdict(explanation))
    else:
        _print(explanation)
        if not python and any(each.command or each.id in OF_VERSIONS for each in explanation.findings[:1]):
            print_text(("With --python ENVIRONMENT, it pins JAX and all its libraries to fit each other.", "dim"))


def _environment_of(given: str) -> Environment:
    from meshwright.diagnose.doctor import find_python, list_packages

    return list_packages(find_python(given))


@contextlib.contextmanager
def _opened(log: str | None) -> Iterator[IO[bytes]]:
    if log is None and sys.stdin.isatty():
        raise InputError(
            "explain needs a log.", "Name its file, or pipe it in: python train.py 2>&1 | meshwright explain"
        )
    if log is None or log == "-":
        yield sys.stdin.buffer
        return
    from xopen import xopen

    path = Path(log).expanduser()
    if path.is_dir():
        raise InputError(f"{log} is a folder.", "Join its logs: cat FOLDER/* | meshwright explain -")
    if not (len(log) < 4096 and all(len(part) < 256 for part in path.parts) and path.exists()):
        near = suggest(log, causes()) if re.fullmatch(r"[\w-]{1,80}", log) else ""
        fix = near if near.startswith("Did") else "Check the path, or pipe the text in. --list shows the ids."
        raise InputError(f"{log[:200]} is neither a file nor a cause's id.", fix)
    try:
        with xopen(path, "rb", threads=0) if path.is_file() else path.open("rb") as file:
            yield file
    except (OSError, EOFError) as error:
        raise InputError(
            f"Cannot read {log}: {first_line(error)}.", "Check that it is whole, and yours to read."
        ) from error


def _print_list(as_json: bool) -> None:
    if as_json:
        print_json({"causes": [{"id": each.id, "title": each.title, "area": each.area} for each in causes().values()]})
        return
    for area, heading in AREAS.items():
        print_text((heading, "bold"))
        for each in causes().values():
            if each.area == area:
                print_text(f"  {each.id:<29}{each.title}")


def _print_finding(finding: Finding, line: int | None) -> None:
    hedge = "Likely: " if finding.confidence == "likely" else ""
    print_text(hedge, (finding.title, "bold"), f" [{finding.id}]", f", at line {line:,}" if line else "")
    for text in finding.evidence:
        print_text((f"  | {text}", "dim"))
    print_text(("Cause: ", "bold"), finding.cause)
    print_text(("Fix: ", "bold"), finding.fix)
    if finding.command:
        print_text(("To change versions: ", "bold"), finding.command)
    print_text(("Source: ", "bold"), finding.sources[0])


def _print(explanation: Explanation) -> None:
    if explanation.findings:
        _print_finding(explanation.findings[0], explanation.line)
    elif explanation.error:
        is_raised = explanation.parsed and explanation.parsed.raised
        what = "The innermost error is" if is_raised else "Nothing was raised, and the first complaint is"
        print_text(("The cause is not known.", "bold"), f" {what} at line {explanation.line:,}:")
        print_text(f"  | {explanation.error}")
    else:
        print_text("No failure was recognised in this log, and it holds no Python exception.")
    if explanation.frame:
        print_text(("Your code: ", "bold"), explanation.frame)
    if last := explanation.last_error:
        print_text(
            (f"The last exception, at line {last.line:,}: ", "bold"), f"{last.error_class or ''} {last.message}".strip()
        )
    for other in (*explanation.findings[1:], *explanation.noticed):
        print_text((f"Also in the log: {other.title} (meshwright explain {other.id})", "dim"))
    if explanation.instead:
        print_text(explanation.instead)
