"""A record's fields, by any spelling of their names. Those that no reader takes are reported."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.io.account import Account, is_empty, is_missing

Records = Iterator[tuple[str, Any]]  # Each with its place, for messages.


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f"the {name} is a {type(value).__name__}, and should be text.", "Give each record one string.")
    if isinstance(value, bool):
        return "true" if value else "false"
    text = "" if is_missing(value) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {name} holds half a character, {text[error.start]!a}.", "Delete that escape.") from error
    return text


class Fields:
    def __init__(self, record: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
        self._record = record
        self._used: list[str] = []
        self._spellings: dict[str, list[str]] = {}
        for name in record:
            if plain_name(name) not in ignored:
                self._spellings.setdefault(plain_name(name), []).append(name)

    def __str__(self) -> str:
        return ", ".join(map(repr, list(self._record)[:20]))

    def as_dict(self) -> dict[str, Any]:
        """All that are not ignored, in the record's own spelling."""
        return {own: self._record[own] for spellings in self._spellings.values() for own in spellings}

    def has(self, *names: str) -> bool:
        """Whether there is such a field, even an empty one."""
        return any(name in self._spellings for name in names)

    def find(self, *names: str) -> str | None:
        """The record's own spelling of the one of these names that holds something."""
        found = [own for name in names for own in self._spellings.get(name, ()) if not is_empty(self._record[own])]
        if len(found) > 1:
            raise InputError(
                f"both {found[0]!r} and {found[1]!r} could be the {names[0]}.",
                f"Remove one, or when training leave it out: --set data.ignore={plain_name(found[1])}",
            )
        return found[0] if found else None

    def peek(self, *names: str) -> Any:
        """None if it is missing or empty."""
        own = self.find(*names)
        return None if own is None else self._record[own]

    def is_blank(self, name: str) -> bool:
        """Whether it is text of no length, which unlike a missing value may be meant."""
        return any(self._record[own] == "" for own in self._spellings.get(name, ()))

    def take(self, *names: str) -> Any:
        own = self.find(*names)
        if own is None:
            return None
        self._used.append(own)
        return self._record[own]

    def close(self, account: Account, noun: str = "record") -> None:
        account.close_fields(self._record, self._used, noun)
