"""The errors that users are meant to read: what happened, and how to fix it."""

import contextlib
import difflib
import importlib.util
from collections.abc import Callable, Iterable, Iterator


class MeshwrightError(Exception):
    """A failure with a known cause. The command line prints it without a traceback and exits with 1."""

    exit_status = 1

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\nFix: {self.fix}" if self.fix else self.problem


class InputError(MeshwrightError, ValueError):
    """A file, setting or argument cannot be used. The command line exits with 2."""

    exit_status = 2


class PromptTooLongError(InputError):
    """A prompt does not fit the model's context."""


class OptionError(InputError):
    """One option of a request cannot be used. A server names it in its refusal."""

    def __init__(self, option: str, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.args = option, problem, fix
        self.option = option


class Unreadable(InputError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot be read: {reason}.", "Repair or remove it.")
        self.reason = reason


@contextlib.contextmanager
def at_place(prefix: str) -> Iterator[None]:
    """Starts an `InputError` from inside the block with where it arose."""
    try:
        yield
    except InputError as error:
        raise InputError(prefix + error.problem, error.fix) from error


@contextlib.contextmanager
def explained_by(notes: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Ends an `InputError` from inside the block with notes on what was left out, which may be its cause."""
    try:
        yield
    except InputError as error:
        raise InputError(" ".join([error.problem, *notes()]), error.fix) from error


def first_line(error: BaseException | str) -> str:
    """Libraries follow the cause with pages of detail."""
    return str(error).strip().partition("\n")[0][:400]


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"This needs {missing[0]}, which is not installed.",
            f'In Meshwright\'s folder, run: pip install ".[{extra}]"',
        )


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a mistyped word, or all of them if none is near."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
