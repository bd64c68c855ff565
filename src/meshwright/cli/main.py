"""The `meshwright` command: finds the subcommand, and turns every failure into one message."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.text import Text

from meshwright import __version__
from meshwright.cli.output import Failed, print_json
from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.runtime import debugging
from meshwright.runtime.host_memory import restart_with_huge_pages
from meshwright.terminal import console, printable

_COMPUTING = ("demo", "finetune", "train", "generate", "serve", "eval")
_COMMANDS = (*_COMPUTING, "export", "tokenize", "doctor", "explain", "plan")
_EPILOG = (
    "Every command takes --json, --debug, --platform, --cpu-devices and --mesh. To debug a computation, add "
    "--debug-nans, --debug-no-jit, --debug-hlo DIR or --debug-profile DIR."
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"meshwright {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train, fine-tune, evaluate and serve sharded models on a laptop, GPUs or a TPU. Start with: meshwright demo"""


def _app(commands: Sequence[str]) -> typer.Typer:
    """Imports only the commands that are needed, so that `explain` starts at once."""
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog=_EPILOG,
    )
    for command in commands:
        name = "evaluate" if command == "eval" else command
        function = getattr(importlib.import_module(f"meshwright.cli.{name}"), name)
        app.command(command, epilog=_EPILOG.partition(". ")[2] if command in _COMPUTING else None)(function)
    return app


class _DebugSwitches(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--debug-nans", dest="nans", action="store_true")
        self.add_argument("--debug-no-jit", dest="no_jit", action="store_true")
        self.add_argument("--debug-hlo", dest="hlo", type=Path)
        self.add_argument("--debug-profile", dest="profile", type=Path)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"The command line is not valid: {message}.", "See: meshwright --help")


def _explained(error: Exception) -> MeshwrightError:
    if isinstance(error, MeshwrightError):
        return error
    from meshwright.diagnose.catalogue import causes
    from meshwright.diagnose.explain import explain_text

    reason = f"{type(error).__name__}: {first_line(error)}"
    if findings := explain_text("".join(traceback.format_exception(error))).findings:
        finding, cause = findings[0], causes()[findings[0].id]
        # A mistake in using JAX would be ours, and its usual fix is no help to the user.
        if cause.fix_in_meshwright or cause.area not in ("program", "sharding", "others"):
            problem = f"{finding.title}. {finding.cause} [{finding.id}]\n{reason}"
            return MeshwrightError(problem, cause.fix_in_meshwright or finding.fix)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason:
        return MeshwrightError(f"Out of memory. {reason}", causes()["device-out-of-memory"].fix_in_meshwright)
    if isinstance(error, OSError):
        return MeshwrightError(first_line(error), "Check that path, its permissions and the free disk space.")
    return MeshwrightError(
        reason, "This is unexpected. Run with --debug, and report the traceback with: meshwright doctor --report"
    )


def run(arguments: Sequence[str]) -> int:
    """Runs a command line in this process, and gives its exit status."""
    # Options may stand before the subcommand as well as after it.
    place = next((index for index, word in enumerate(arguments) if word in _COMMANDS), 0)
    arguments = [*arguments[place : place + 1], *arguments[:place], *arguments[place + 1 :]]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        switches, rest = _DebugSwitches().parse_known_args(options)
        with debugging.switched(**vars(switches)):
            named = [word for word in arguments[:1] if word in _COMMANDS]
            _app(named or _COMMANDS)([*rest, *arguments[len(options) :]], prog_name="meshwright")
    except SystemExit as done:
        if done.code and "--json" in options:
            problem = "The command line is not valid." if done.code == 2 else "Interrupted."
            print_json({"error": {"problem": problem, "fix": "See standard error."}})
        return 0 if not done.code else 2 if done.code == 2 else 1
    except Failed:
        return 1
    except Exception as error:
        failure = _explained(error)
        if {"--debug", "--debug-nans", "--debug-no-jit"} & set(options):
            sys.excepthook(type(error), error, error.__traceback__)
        console.print(Text.assemble(("Error: ", "bold red"), printable(failure.problem)))
        console.print(Text.assemble(("Fix: ", "bold"), printable(failure.fix)))
        if "--json" in options:
            print_json({"error": {"problem": failure.problem, "fix": failure.fix}})
        return failure.exit_status
    return 0


def main() -> None:
    command = next((word for word in sys.argv[1:] if word in _COMMANDS), None)
    if command in _COMPUTING and not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
