"""Tables of paths and labels."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshwright.config.classify import PictureColumns
from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import Locator, find_column, label_text, spellings
from meshwright.data.pictures import captions
from meshwright.data.pictures.picture import Listing, Picture, is_picture
from meshwright.data.records import read_records
from meshwright.data.sources import format_of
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


Columns = PictureColumns | CaptionColumns


def _label_kind(columns: Columns) -> tuple[str, Sequence[str]]:
    return ("caption", captions.COLUMNS) if isinstance(columns, CaptionColumns) else ("label", _LABEL)


def text_in(value: Any, columns: Columns, place: str) -> str | None:
    return (captions.caption_text if isinstance(columns, CaptionColumns) else label_text)(value, place)


def choose_columns(names: Sequence[str], columns: Columns, path: Path) -> tuple[str, str | None]:
    image = find_column(names, "image", columns.image, _IMAGE, path, needed=True)
    kind, usual = _label_kind(columns)
    return str(image), find_column(names, kind, columns.label, usual, path, needed=False)


def read_table(path: Path, columns: Columns) -> Listing:
    known = {*spellings(columns.image, _IMAGE), *spellings(columns.label, _label_kind(columns)[1])}
    pictures, locate, choose = [], Locator(path, is_picture), functools.cache(choose_columns)
    for line, record in read_records(path, format_of(path) or "csv", known):
        place = f"{path}, {line}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a record with a path and a label.", "Correct or delete it.")
        image, label = choose(tuple(record), columns, path)
        written = str(record[image] or "").strip() if record[image] != 0 else "0"
        file = locate(written, place) if written else None
        pictures.append(Picture(str(file or place), text_in(record.get(label), columns, place), file))
    return Listing(pictures)
