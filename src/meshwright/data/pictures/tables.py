"""Tables of paths and labels."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.config.classify import PictureColumns
from meshwright.data.pictures.picture import Listing, Picture, is_picture
from meshwright.data.records import read_records
from meshwright.data.sources import format_of, walk
from meshwright.errors import InputError

_IMAGE = (
    "image",
    "img",
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "image_path",
    "image_id",
    "id",
)
_LABEL = ("label", "labels", "class", "class_name", "category", "target", "fine_label")


def _wanted(columns: PictureColumns) -> tuple[Sequence[str], Sequence[str]]:
    return [columns.image.lower()] if columns.image else _IMAGE, [columns.label.lower()] if columns.label else _LABEL


def choose_columns(names: Iterable[str], columns: PictureColumns, path: Path) -> tuple[str, str | None]:
    present = {name.strip().lower().replace(" ", "_"): name for name in names}
    image, label = (
        next((present[key] for each in wanted if (key := each.replace(" ", "_")) in present), None)
        for wanted in _wanted(columns)
    )
    if image is None or (columns.label and label is None):
        kind = "image" if image is None else "label"
        raise InputError(
            f"{path} has no {kind} column among {', '.join(map(repr, list(present.values())[:12]))}.",
            f"Give it the header path,label, or name the column: data.columns.{kind}=NAME",
        )
    return image, label


def _whole(text: str) -> str:
    """A spreadsheet may write the class or the picture 3 as 3.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def label_text(value: Any, place: str) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"{place}: the label is {str(value)[:60]}, and a picture has one class.", "Keep one.")
    return None if value is None else _whole(str(value).strip()) or None


class Locator:
    """Finds what a table calls a picture: a path from the table's folder, or else the one file of that name below."""

    def __init__(self, table: Path) -> None:
        self._folder = table.parent

    @functools.cached_property
    def _by_name(self) -> Mapping[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for file in walk(self._folder):
            for name in (file.name, file.stem) if is_picture(file.name) else ():
                found.setdefault(name.lower(), []).append(file)
        return found

    def __call__(self, written: str, place: str) -> Path:
        path = self._folder / written.strip().replace("\\", "/")
        if path.is_file():
            return path
        matches = self._by_name.get(path.name.lower()) or self._by_name.get(_whole(path.name), [])
        if "/" in written.replace("\\", "/"):
            matches = [each for each in matches if each.parent.name.lower() == path.parent.name.lower()]
        if len(matches) > 1:
            raise InputError(f"{place}: {written!r} could be {matches[0]} or {matches[1]}.", "Write its folder too.")
        return matches[0] if matches else path


def read_table(path: Path, columns: PictureColumns) -> Listing:
    known = {spelling for wanted in _wanted(columns) for each in wanted for spelling in (each, each.replace("_", " "))}
    pictures, locate, choose = [], Locator(path), functools.cache(choose_columns)
    for line, record in read_records(path, format_of(path) or "csv", known):
        place = f"{path}, {line}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a record with a path and a label.", "Correct or delete it.")
        image, label = choose(tuple(record), columns, path)
        written = str(record[image] or "").strip() if record[image] != 0 else "0"
        file = locate(written, place) if written else None
        pictures.append(Picture(str(file or place), label_text(record.get(label), place), file))
    return Listing(pictures)
