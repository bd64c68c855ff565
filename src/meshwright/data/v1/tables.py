"""Tables that list files: "1,000" was the label 1, NaN the label "nan", and HEIC files were unknown."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from meshwright.data import columns
from meshwright.data.tables.fields import Records
from meshwright.data.v1.files import walk
from meshwright.data.v1.records import read_records
from meshwright.io.account import Account


class V1TableRules(columns.TableRules):
    version = 1

    def records(self, path: Path, columns: Collection[str], account: Account) -> Records:
        return read_records(path, columns)

    def files(self, folder: Path) -> Iterable[Path]:
        return (each for each in walk(folder) if self.sees(each.name))

    def sees(self, name: str) -> bool:
        return not name.lower().endswith((".heic", ".heif", ".hif"))

    def in_archive(
        self, names: Sequence[str], by_folder: bool, account: Account
    ) -> list[tuple[str | None, str | None]]:
        return [(posixpath.basename(posixpath.dirname(name)).strip("."), None) for name in names]

    def is_missing(self, value: Any) -> bool:
        return value is None

    def whole(self, text: str) -> str:
        return re.sub(r"^(\d+)[.,]0+$", r"\1", text)
