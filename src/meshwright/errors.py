"""The errors that users are meant to read: what happened, and how to fix it."""

import difflib
from collections.abc import Iterable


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


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a mistyped word, or all of them if none is near."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
