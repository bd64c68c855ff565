"""Data that is given as Python objects. It is written to the cache as JSON Lines, and from there read as any file."""

import datetime
import decimal
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.io.cache import cache_folder, cached_folder
from meshwright.io.files import scratch_folder

_FILE = "given-in-python.jsonl"
_KINDS = "Give paths, a list of dicts, a pandas DataFrame or a datasets.Dataset."


def name_of(path: str | Path) -> str:
    """What messages call a file. A line of ours is the record of that number."""
    return "The data" if is_from_memory(path) else str(path)


def is_from_memory(path: str | Path) -> bool:
    return Path(path).name == _FILE


def as_paths(data: Any) -> list[str]:
    """`data` is a path, several, or records."""
    if isinstance(data, str | os.PathLike):
        return [str(data)]
    items = _items(data)
    if not isinstance(items, Sized):
        items = list(items)
    if all(isinstance(each, str | os.PathLike) for each in items):
        return list(map(str, items))
    return [str(_saved(items))]


def _items(data: Any) -> Iterable[Any]:
    if hasattr(data, "column_names") and not isinstance(data, Sized):
        raise InputError("A streamed data set may have no end.", "Give a part of it: list(dataset.take(10_000))")
    if isinstance(data, Mapping):
        names = ", ".join(map(repr, list(data)[:5]))
        raise InputError(f"The data is a mapping, of {names}.", f"If those are splits, give one of them. {_KINDS}")
    if hasattr(data, "to_pylist"):  # Arrow's table.
        return data.to_pylist()
    if hasattr(data, "iter_rows"):  # Polars'.
        return data.iter_rows(named=True)
    if hasattr(data, "itertuples"):  # pandas', which has several ways to write a missing value.
        if not data.columns.is_unique:
            raise InputError("The DataFrame has two columns of one name.", "Rename or drop one.")
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InputError(f"The data is of the type {type(data).__name__}.", _KINDS)
    return data


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | Path):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _saved(records: Iterable[Any]) -> Path:
    digest = hashlib.sha256()
    with scratch_folder(cache_folder("given"), "records") as scratch:
        with (scratch / _FILE).open("wb") as file:
            for number, record in enumerate(records, 1):
                try:
                    line = json.dumps(_plain(record)).encode() + b"\n"
                except (TypeError, RecursionError) as error:
                    fix = "Keep to text, numbers, lists and dicts, or drop that column."
                    raise InputError(f"The data's record {number:,} cannot be read: {error}.", fix) from error
                file.write(line)
                digest.update(line)

        def move_in(folder: Path) -> None:
            (scratch / _FILE).rename(folder / _FILE)

        return cached_folder("given", digest.hexdigest(), move_in, lambda folder: (folder / _FILE).exists()) / _FILE
