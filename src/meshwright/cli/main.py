"""The `meshwright` command: finds the subcommand, and turns every failure into one message."""

import importlib
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.text import Text

from meshwright import __version__
from meshwright.cli.entry import COMMANDS, COMPUTING, prepare_process
from meshwright.cli.output import Failed, print_json
from meshwright.cli.switches import with_switches
from meshwright.config.trl_names import advice_for
from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.terminal import console, printable
from meshwright.launch.parent_pipe import PARENT_PIPE, end_with_launcher

_ON_HOSTS = ("finetune", "train", "eval")
_LINGER_S = 5
_EPILOG = "Every command takes --json, --debug, --platform, --cpu-devices and --mesh."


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
        app.command(command)(with_switches(function, computes=command in COMPUTING, on_hosts=command in _ON_HOSTS))
    return app


def check_arguments(arguments: Sequence[str]) -> None:
    """Raises the usage error that this command line would, and runs nothing."""
    name = next(word for word in arguments if word in COMMANDS)
    others = list(arguments)
    others.remove(name)
    group: Any = typer.main.get_command(_app([name]))
    group.commands[name].make_context(name, others)


def _explained(error: Exception) -> MeshwrightError:
    if isinstance(error, MeshwrightError):
        return error
    from meshwright.diagnose.catalogue import causes
    from meshwright.diagnose.explain import explain_text

    reason = f"{type(error).__name__}: {first_line(error)}"
    explanation = explain_text("".join(traceback.format_exception(error)))
    if findings := explanation.findings:
        finding = findings[0]
        cause = causes()[findings[0].id]
        # A mistake in using JAX would be ours, and its usual fix is no help to the user.
        is_ours = cause.area in ("program", "sharding", "libraries", "others", "python")
        if cause.fix_in_meshwright or not (is_ours or explanation.error):
            problem = f"{finding.title}. {finding.cause} [{finding.id}]\n{reason}"
            return MeshwrightError(problem, cause.fix_in_meshwright or finding.fix)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason:
        return MeshwrightError(f"Out of memory. {reason}", causes()["device-out-of-memory"].fix_in_meshwright)
    if isinstance(error, OSError):
        return MeshwrightError(first_line(error), "Check that path, its permissions and the free disk space.")
    return MeshwrightError(
        reason, "This is unexpected. Run with --debug, and report the traceback with: meshwright doctor --report"
    )


def _refuse_trl_flags(words: Sequence[str]) -> None:
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if advice := advice_for(flag):
            raise InputError(f"There is no option {flag}.", f"{advice} Any key can be given as --set KEY=VALUE.")


def run(arguments: Sequence[str]) -> int:
    """Runs a command line in this process, and gives its exit status."""
    # Options may stand before the subcommand as well as after it.
    place = next((index for index, word in enumerate(arguments) if word in COMMANDS), 0)
    arguments = [*arguments[place : place + 1], *arguments[:place], *arguments[place + 1 :]]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        named = [word for word in arguments[:1] if word in COMMANDS]
        if named in (["finetune"], ["train"], ["plan"]):
            _refuse_trl_flags(options)
        _app(named or COMMANDS)(arguments, prog_name="meshwright")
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
    command = prepare_process()
    if command in _ON_HOSTS:  # Gloo prints to standard output, which is for the result alone.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if os.environ.pop(PARENT_PIPE, None):
        end_with_launcher()
    status = run(sys.argv[1:])
    if status and "meshwright.parallel.hosts" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # As it exits, JAX waits for the other hosts, which may be waiting in a collective for this one.
        sys.stdout.flush()
        timer = threading.Timer(_LINGER_S, os._exit, [status])
        timer.daemon = True
        timer.start()
    sys.exit(status)
