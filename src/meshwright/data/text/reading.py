"""Walks the files and records of a source, and keeps to the wanted split. What a record means is left to a subclass."""

import abc
import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from meshwright.config.language import DataConfig
from meshwright.data.in_memory import name_of
from meshwright.data.splits import first_split, marked_split, skipped_split
from meshwright.data.tables.fields import Fields, plain_name
from meshwright.data.tables.records import read_records
from meshwright.data.text.shapes import as_fields
from meshwright.data.text.sources import TextSource
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.io.file_types import has_named_fields

T = TypeVar("T")


class RecordReader(abc.ABC, Generic[T]):
    reads_all_columns = False

    def __init__(self, data: DataConfig, account: Account, columns: Collection[str]) -> None:
        """`columns` are the plain names that it looks for."""
        self._data = data
        self._account = account
        self._columns = {*columns, "label", "split"}
        self._ignored = frozenset(map(plain_name, data.ignore))
        self._place = ""  # Of the record that is being read, for notes.

    @abc.abstractmethod
    def from_record(self, fields: Fields) -> Iterator[T]: ...

    @abc.abstractmethod
    def _from_text(self, path: Path) -> Iterator[T]:
        """Of a file of text or tokens, which has no records."""

    def read(self, source: TextSource) -> Iterator[T]:
        # Few sources mark the splits of their records, and only those are read an extra time.
        self._kept_splits = functools.cache(lambda: self._choose_splits(source))
        for path in source.files:
            yield from self._read_file(path, path.name if len(source.files) > 1 else "")

    def _read_file(self, path: Path, name: str) -> Iterator[T]:
        is_empty = True
        if not has_named_fields(path):
            for each in self._from_text(path):
                is_empty = False
                yield each
        else:
            for place, fields in self._records(path, self._account):
                is_empty = False
                self._place = f"{name}, {place}" if name else place
                with at_place(f"{name_of(path)}, {place}: "):
                    yield from self.from_record(fields) if self._is_in_split(fields) else ()
        self._account.tally("skipped", "empty file", "", filter(None, [name]), is_empty)

    def _is_in_split(self, fields: Fields) -> bool:
        if split := marked_split(fields.peek("split")):
            fields.take("split")
            if self._data.splits is not False and split not in self._kept_splits():
                self._account.skip("record", f"{skipped_split(split)} (data.splits=false keeps them)", self._place)
                return False
        return True

    def _records(self, path: Path, account: Account) -> Iterator[tuple[str, Fields]]:
        for place, record in read_records(path, self._columns, account, self._data.quoted, self.reads_all_columns):
            with at_place(f"{name_of(path)}, {place}: "):
                fields = as_fields(record, self._ignored)
            yield place, fields

    def _choose_splits(self, source: TextSource) -> list[str | None]:
        """Of the splits that records are marked with, those that are wanted."""
        present: set[str | None] = set()
        for path in source.files:
            if not has_named_fields(path):
                present.add(None)
            else:
                present.update(marked_split(fields.peek("split")) for _, fields in self._records(path, Account()))
        if kept := first_split(present, source.wanted):
            return kept
        if len(present) > 1:
            raise InputError(f"no record is of the {source.wanted[0]} split.", "To take all, set data.splits=false.")
        self._account.guess(f"all its records are of the {min(map(str, present))} split, and are used all the same")
        return list(present)
