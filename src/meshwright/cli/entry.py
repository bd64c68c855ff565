"""Where the command starts. It imports next to nothing, as a command that computes first restarts the process."""

import gc
import sys

from meshwright.parallel.host_memory import restart_with_huge_pages

COMPUTING = ("demo", "finetune", "train", "generate", "serve", "eval", "predict")
COMMANDS = (*COMPUTING, "compare", "launch", "export", "tokenize", "doctor", "explain", "plan")


def prepare_process() -> str | None:
    """Gives the name of the subcommand."""
    command = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    if command in COMPUTING and not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
        gc.set_threshold(50_000)  # Importing JAX and tracing make many objects, and little garbage.
    return command


def main() -> None:
    prepare_process()
    from meshwright.cli import main as command_line

    command_line.main()
