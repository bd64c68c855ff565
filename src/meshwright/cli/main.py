"""The `meshwright` command: finds the subcommand, and turns every failure into one message."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from rich.text import Text

from meshwright import __version__
from meshwright.cli.demo import demo
from meshwright.cli.evaluate import evaluate
from meshwright.cli.export import export
from meshwright.cli.finetune import finetune
from meshwright.cli.generate import generate
from meshwright.cli.output import print_json
from meshwright.cli.serve import serve
from meshwright.cli.tokenize import tokenize
from meshwright.cli.train import train
from meshwright.errors import MeshwrightError, first_line
from meshwright.runtime.host_memory import restart_with_huge_pages
from meshwright.terminal import console, printable

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "finetune": finetune,
    "train": train,
    "generate": generate,
    "serve": serve,
    "eval": evaluate,
    "export": export,
    "tokenize": tokenize,
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Every command takes --json, --debug, --platform, --cpu-devices and --mesh.",
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"meshwright {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train, fine-tune, evaluate and serve sharded models on a laptop, GPUs or a TPU. Start with: meshwright demo"""


def _explained(error: Exception) -> MeshwrightError:
    if isinstance(error, MeshwrightError):
        return error
    reason = first_line(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason:
        return MeshwrightError(
            f"Out of memory. {reason}",
            "Stop other programs on these devices. To train, set compute.micro_batch_size=1 and compute.remat=full; "
            "to serve, lower --cache-tokens or use --quantize int8.",
        )
    if isinstance(error, OSError):
        return MeshwrightError(reason, "Check that path, its permissions and the free disk space.")
    return MeshwrightError(
        f"{type(error).__name__}: {reason}",
        "This is unexpected. Run with --debug, and report the traceback.",
    )


def run(arguments: Sequence[str]) -> int:
    """Runs a command line in this process, and gives its exit status."""
    # Options may stand before the subcommand as well as after it.
    place = next((index for index, word in enumerate(arguments) if word in _COMMANDS), 0)
    arguments = [*arguments[place : place + 1], *arguments[:place], *arguments[place + 1 :]]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        app(arguments, prog_name="meshwright")
    except SystemExit as done:
        if done.code and "--json" in options:
            problem = "The command line is not valid." if done.code == 2 else "Interrupted."
            print_json({"error": {"problem": problem, "fix": "See standard error."}})
        return 0 if not done.code else 2 if done.code == 2 else 1
    except Exception as error:
        failure = _explained(error)
        if "--debug" in options:
            sys.excepthook(type(error), error, error.__traceback__)
        console.print(Text.assemble(("Error: ", "bold red"), printable(failure.problem)))
        console.print(Text.assemble(("Fix: ", "bold"), printable(failure.fix)))
        if "--json" in options:
            print_json({"error": {"problem": failure.problem, "fix": failure.fix}})
        return failure.exit_status
    return 0


def main() -> None:
    if (_COMMANDS.keys() - {"export", "tokenize"}) & set(sys.argv) and not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
