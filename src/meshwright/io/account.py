"""What became of a user's input. Every reader reports here, so that nothing is left out or guessed in silence.

A reader says what it used, and the rest is named. So a file or a field that no reader has heard of is still reported.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from meshwright.io.terminal import MAX_LISTED, counted, listed, warn

_MAX_TALLIES = 100
_MAX_NAME_CHARS = 300


@dataclass
class _Tally:
    count: int = 0
    examples: list[str] = field(default_factory=list)


def is_missing(value: Any) -> bool:
    """Tables write a missing value as null or as NaN."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def is_empty(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str | list | dict) and not value)


class Account:
    def __init__(self) -> None:
        self._guesses: dict[str, None] = {}
        self._tallies: dict[tuple[str, str, str], _Tally] = {}

    def guess(self, sentence: str) -> None:
        """A choice that the user did not make. It is told once."""
        if len(self._guesses) < _MAX_TALLIES:
            self._guesses[sentence] = None

    def tally(self, before: str, noun: str, after: str, examples: Iterable[str] = (), count: int = 1) -> None:
        """Adds to the count in a note of the form: before 3 nouns after: first; second; third."""
        if count:
            tally = self._tallies.setdefault((before, noun, after), _Tally())
            tally.count += count
            for example in examples:
                if len(tally.examples) == MAX_LISTED:
                    break
                tally.examples.append(example[:_MAX_NAME_CHARS])

    def skip(self, noun: str, reason: str, *names: str) -> None:
        """One for each name."""
        self.tally("skipped", noun, reason, names, len(names))

    def close_fields(self, record: Mapping[str, Any], used: Collection[str | None], noun: str = "record") -> None:
        """Names each field that holds something, and was not used."""
        for name, value in record.items():
            if name in used or is_empty(value):
                continue
            before = f"did not use the field {name[:80]!r} of"
            if len(self._tallies) < _MAX_TALLIES or (before, noun, "") in self._tallies:
                self.tally(before, noun, "")
            else:
                self.tally("did not use", "value", "of yet other fields")

    def merge(self, other: "Account") -> None:
        self._guesses |= other._guesses
        for phrase, tally in other._tallies.items():
            self.tally(*phrase, tally.examples, tally.count)

    def notes(self, name: str) -> list[str]:
        """In sentences that start with the input's `name`."""
        sentences = list(self._guesses)
        for (before, noun, after), tally in self._tallies.items():
            phrase = " ".join(filter(None, (before, counted(tally.count, noun), after)))
            sentences.append(f"{phrase}: {listed(tally.examples, tally.count)}" if tally.examples else phrase)
        return [f"{name}: {sentence}." for sentence in sentences]

    def warn(self, name: str) -> None:
        for note in self.notes(name):
            warn(note)

    def to_json(self) -> dict[str, Any]:
        tallies = [[*phrase, tally.examples, tally.count] for phrase, tally in self._tallies.items()]
        return {"guesses": list(self._guesses), "tallies": tallies}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        account = cls()
        account._guesses = dict.fromkeys(stored.get("guesses", ()))
        for tally in stored.get("tallies", ()):
            account.tally(*tally)
        return account
