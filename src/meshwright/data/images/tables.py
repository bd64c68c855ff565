"""Tables of paths and labels."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshwright.config.classify import ImageColumns
from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import Locator, NoColumn, TableRules, find_column, spellings
from meshwright.data.images import captions
from meshwright.data.images.stored_image import StoredImage, is_image
from meshwright.data.splits import marked_split
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account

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


Columns = ImageColumns | CaptionColumns


def _label_kind(columns: Columns) -> tuple[str, Sequence[str]]:
    return ("caption", captions.COLUMNS) if isinstance(columns, CaptionColumns) else ("label", _LABEL)


def text_in(value: Any, columns: Columns, place: str, rules: TableRules, account: Account) -> str | None:
    if isinstance(columns, CaptionColumns):
        return None if rules.is_missing(value) else captions.caption_text(value, place, account)
    return rules.label(value, place)


def choose_columns(
    names: Sequence[str], columns: Columns, path: Path, needs_label: bool = False
) -> tuple[str, str | None, str | None]:
    """Those of the image, its label or caption, and its split."""
    image = find_column(names, "image", columns.image, _IMAGE, path, needed=True)
    kind, usual = _label_kind(columns)
    label = find_column(names, kind, columns.label, usual, path, needs_label)
    return str(image), label, find_column(names, "split", None, ["split"], path, needed=False)


def read_table(
    path: Path, columns: Columns, rules: TableRules, account: Account, needs_label: bool = False
) -> list[StoredImage]:
    known = {*spellings(columns.image, _IMAGE), *spellings(columns.label, _label_kind(columns)[1])}
    images = list[StoredImage]()
    locate = Locator(path, is_image, rules)
    tick_columns = rules.tick_columns(path, known)
    choose = functools.cache(choose_columns)
    for line, record in rules.records(path, known, account):
        place = f"{path}, {line}"
        if not isinstance(record, dict):
            kind = InputError if images else NoColumn
            raise kind(f"{place}: not a record with a path and a label.", "Correct or delete it.")
        with at_place(f"{place}: ") if images else contextlib.nullcontext():  # That makes it a plain error.
            is_needed = needs_label and not images and not rules.multi_label
            image, label, split = choose(tuple(record), columns, path, is_needed)
        written = str(record[image] or "").strip() if record[image] != 0 else "0"
        file = locate(written, place) if written else None
        ticks = set() if label else tick_columns - {image, split}
        cell = rules.ticked(record, ticks, place) if ticks else record.get(label)
        text = text_in(cell, columns, place, rules, account)
        marked = marked_split(record.get(split))
        images.append(StoredImage(str(file or place), text, file, split=marked))
        account.close_fields(record, (image, label, split if marked else None, *ticks), "row")
    return images
