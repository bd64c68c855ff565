"""Tables of recordings: a path, and any of a start, an end, a sentence and a label."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.config.contrastive import ClipColumns
from meshwright.data.clips.media import is_media
from meshwright.data.columns import Locator, NoColumn, TableRules, find_column, spellings
from meshwright.data.splits import marked_split
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account

_NAMES = {
    "path": ("path", "video", "audio", "file", "filename", "file_name", "filepath", "file_path", "video_path"),
    "start": ("start", "start_time", "start_seconds", "time_start", "begin"),
    "end": ("end", "end_time", "end_seconds", "time_end", "stop"),
    "text": ("text", "caption", "captions", "sentence", "narration", "description"),
    "label": ("label", "labels", "class", "class_name", "category", "action", "target"),
}
_NAMES["path"] += ("audio_path", "clip", "video_id", "id")


class Entry(NamedTuple):
    """What the user says of a file. Nothing of it has been checked against the file."""

    file: Path
    start: float | None = None
    end: float | None = None
    text: str | None = None
    label: str | None = None
    split: str | None = None


def seconds_of(value: Any, place: str) -> float | None:
    """From 75.5, 75,5, 1:15.5 or 00:01:15,500."""
    text = "" if value is None else re.sub(r"\s", "", str(value)).removesuffix("s")
    if not text:
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"{place}: the time {text} could be thousands or thousandths.", "Write it with a point.")
    text = re.sub(r"^(\d{1,3})(?:,(\d{3})(?=\.)|\.(\d{3})(?=,))", r"\1\2\3", text).replace(",", ".")
    if re.fullmatch(r"(\d{1,3}:){0,2}\d{0,9}\.?\d{1,20}([eE][-+]?\d{1,2})?", text):
        total = sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
        if math.isfinite(total):
            return total
    raise InputError(f"{place}: {str(value)[:40]!r} is not a time.", "Write seconds, such as 75.5, or 1:15.5.")


def _choose(header: Iterable[str], columns: ClipColumns, path: Path) -> dict[str, str | None]:
    chosen = {
        kind: find_column(header, kind, getattr(columns, kind), usual, path, needed=kind == "path")
        for kind, usual in _NAMES.items()
    }
    return chosen | {"split": find_column(header, "split", None, ["split"], path, needed=False)}


def read_manifest(path: Path, columns: ClipColumns, rules: TableRules, account: Account) -> list[Entry]:
    known = {each for kind, usual in _NAMES.items() for each in spellings(getattr(columns, kind), usual)}
    entries = list[Entry]()
    locate = Locator(path, is_media, rules)
    tick_columns = rules.tick_columns(path, known | {"split"})
    choose = functools.cache(_choose)
    for line, record in rules.records(path, known | {"split"}, account):
        place = f"{path}, {line}"
        if not isinstance(record, dict):
            raise (InputError if entries else NoColumn)(f"{place}: not a record with a path.", "Correct or delete it.")
        with at_place(f"{place}: ") if entries else contextlib.nullcontext():  # That makes it a plain error.
            names = choose(tuple(record), columns, path)
        cells = {kind: None if rules.is_missing(record.get(name)) else record[name] for kind, name in names.items()}
        split = marked_split(cells["split"])
        used = [name for kind, name in names.items() if kind != "split" or split]
        if not names["label"] and (ticks := tick_columns.difference(used)):
            cells["label"] = rules.ticked(record, ticks, place)
            used += ticks
        account.close_fields(record, used, "row")
        written = "" if cells["path"] is None else str(cells["path"]).strip()
        if not written or isinstance(cells["path"], dict | list):
            raise InputError(f"{place}: the path is missing.", "Fill it in, or delete the row.")
        start, end = (seconds_of(cells[kind], place) for kind in ("start", "end"))
        if end is not None and end <= (start or 0):
            raise InputError(f"{place}: it ends at {end:g} s, and starts at {start or 0:g} s.", "Correct one.")
        file = locate(written, place)
        label = rules.label(cells["label"], place)
        for text in cells["text"] or [None] if isinstance(cells["text"], list) else [cells["text"]]:
            sentence = None if text is None else " ".join(str(text).split()) or None
            entries.append(Entry(file, start, end, sentence, label, split))
    return entries
