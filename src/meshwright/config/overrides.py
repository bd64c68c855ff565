"""Reads `key=value` from the command line. How a value is read depends on the kind of its setting."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from meshwright.compat.mtj.config import MtjConfig
from meshwright.config.load import AnyConfig
from meshwright.errors import InputError


def parse_overrides(items: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for item in items:
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals or not key:
            raise InputError(f"{item!r} is not a setting.", "Write key=value, such as optimizer.lr=1e-4.")
        overrides[key] = _parse(text, _kinds().get(key))
    return overrides


def _parse(text: str, kind: Any) -> Any:
    """A setting that takes text gets it as it was typed, unless that is null or in JSON's quotes."""
    with contextlib.suppress(ValueError, RecursionError):
        if kind is None:
            return json.loads(text)
        value = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
        if value is None or isinstance(value, str) or (isinstance(value, list) and kind is not str):
            return value
    if kind is str or not (text.startswith("[") and text.endswith("]")):
        return text
    if re.match(r"""\[\s*['"]""", text):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return [str(each) for each in ast.literal_eval(text)]
    if re.match(r"[^\[]*\]", text[1:-1]):  # The first bracket closes early, as in [INST] Hi, you [/INST].
        return text
    return [part.strip(" '\"") for part in text[1:-1].split(",")]


@functools.cache
def _kinds() -> dict[str, Any]:
    """For each setting that takes text, `str` or `list[str]`."""
    return {key: kind for config in (*get_args(AnyConfig), MtjConfig) for key, kind in _text_settings(config, "")}


def _text_settings(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        for kind in _alternatives(field.annotation):
            if kind in (str, list[str]):
                yield prefix + name, kind
            elif isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _text_settings(kind, f"{prefix}{name}.")


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if type(None) in get_args(annotation):
        return [kind for each in get_args(annotation) for kind in _alternatives(each)]
    return [annotation]
