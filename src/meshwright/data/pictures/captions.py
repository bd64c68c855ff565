"""Captions: in a table's cell, or in a .txt file beside a picture."""

import functools
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.files import read_text

COLUMNS = ("text", "caption", "captions", "prompt", "description", "sentence", "txt")
_MAX_BYTES = 2**20


def caption_text(value: Any, place: str) -> str | None:
    """Of several, the first."""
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

    def __call__(self, picture: Path) -> str | None:
        exact, texts = picture.with_suffix(".txt"), self._texts(picture.parent)
        file = exact if exact.is_file() else texts.get(exact.name.lower()) or texts.get(f"{picture.name.lower()}.txt")
        if file and file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is larger than the limit of 1 MiB for a caption.", "Shorten it.")
        return caption_text(read_text(file), str(file)) if file else None
