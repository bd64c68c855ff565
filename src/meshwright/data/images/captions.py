"""Captions: in a table's cell, or in a .txt file beside an image."""

import functools
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.files import read_text

COLUMNS = ("text", "caption", "captions", "prompt", "description", "sentence", "txt")
_MAX_BYTES = 2**20


def caption_text(value: Any, place: str, account: Account) -> str | None:
    """Of several, the first."""
    if isinstance(value, list):
        account.tally("skipped", "caption", "after an image's first", count=len(value[1:]))
    value = next(iter(value), None) if isinstance(value, list) else value
    if isinstance(value, list | dict):
        raise InputError(f"{place}: the caption is {str(value)[:60]}, which is not text.", "Name another column.")
    return None if value is None else " ".join(str(value).split()) or None


class Beside:
    """Finds cat.txt or cat.jpg.txt beside cat.jpg, in any letter case. Each folder is listed once."""

    def __init__(self) -> None:
        self._texts = functools.cache(
            lambda folder: {each.name.lower(): each for each in folder.glob("*.[tT][xX][tT]")}
        )

    def file_of(self, image: Path) -> Path | None:
        exact = image.with_suffix(".txt")
        texts = self._texts(image.parent)
        return exact if exact.is_file() else texts.get(exact.name.lower()) or texts.get(f"{image.name.lower()}.txt")

    def __call__(self, image: Path) -> str | None:
        file = self.file_of(image)
        if file and file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is larger than the limit of 1 MiB for a caption.", "Shorten it.")
        return caption_text(read_text(file), str(file), Account()) if file else None
