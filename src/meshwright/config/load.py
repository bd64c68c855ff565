"""Reads a config from a preset or a TOML, YAML or JSON file, with `key=value` overrides on top."""

import copy
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from meshwright.config.schema import Config
from meshwright.errors import InputError, suggest
from meshwright.files import read_text

_PRESETS = Path(__file__).parent / "presets"
_MAX_BYTES = 2**20
_MAX_VALUES = 100_000
# A run's config.json holds these beside its settings, and can itself be trained from.
RECORD_KEYS = ("format_version", "origin")
_FLAG_KEYS = {
    "seq_len": "data.seq_len",
    "weights": "data.weights",
    "lr": "optimizer.lr",
    "lora": "lora.rank",
    "quantize": "model.quantize",
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_config(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    if isinstance(source, Mapping):
        return build_config(source, overrides, "The config")
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source).lower() not in preset_names():
            raise InputError(f"{source} is neither a config file nor a preset.", suggest(str(source), preset_names()))
        path = _PRESETS / f"{str(source).lower()}.toml"
    values = {key: value for key, value in _read(path).items() if key not in RECORD_KEYS}
    return build_config(values, overrides, f"The config {source}")


def finetune_config(
    model: str | Path,
    paths: Sequence[str],
    flags: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Config:
    """`flags` are `finetune`'s short names for settings. Those that are None were not given."""
    given = {_FLAG_KEYS.get(flag, flag): value for flag, value in flags.items() if value is not None}
    return build_config(
        {"model": {"path": str(model)}, "data": {"path": list(paths)}}, {**given, **settings}, "The command"
    )


def _read(path: Path) -> dict[str, Any]:
    parsers: dict[str, Any] = {
        ".toml": tomllib.loads,
        ".json": json.loads,
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
    }
    suffix = path.suffix.lower()
    if suffix not in parsers or path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is not a config: those are .toml, .yaml or .json files of at most 1 MiB.",
            "To train on a data file, use: meshwright finetune MODEL DATA --out RUN",
        )
    text = read_text(path)
    try:
        values = parsers[suffix](text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}", "Correct the file there.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings.", "Give at least model.path and data.path.")
    # YAML's aliases let a small file stand for a huge or endless tree.
    pending: list[Any] = [values]
    for _ in range(_MAX_VALUES):
        if not pending:
            return values
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise InputError(f"{path} holds more than {_MAX_VALUES:,} values.", "Name a folder in place of its files.")


def parse_overrides(items: Iterable[str]) -> dict[str, Any]:
    """Values are JSON where they parse as JSON, lists where they are in brackets, and otherwise text."""

    def parse(text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            if text.startswith("[") and text.endswith("]"):
                return [part.strip(" '\"") for part in text[1:-1].split(",")]
            return text

    overrides = {}
    for item in items:
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{item!r} is not a setting.", "Write key=value, such as optimizer.lr=1e-4.")
        overrides[key.strip()] = parse(text.strip())
    return overrides


def build_config(values: Mapping[str, Any], overrides: Mapping[str, Any], place: str) -> Config:
    merged = copy.deepcopy(dict(values))
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if overrides.get(one) is not None:
            merged.pop(other, None)
    for section in ("model", "data"):
        merged.setdefault(section, {})
    for key, value in overrides.items():
        *parents, last = key.split(".")
        target = merged
        for parent in parents:
            if not isinstance(target.get(parent), dict):
                target[parent] = {}
            target = target[parent]
        target[last] = str(value) if isinstance(value, Path) else value
    try:
        return Config.model_validate(merged)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the spelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explain(first, place) from error


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")


def _explain(error: Mapping[str, Any], place: str) -> InputError:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        known = list(_keys(Config))
        misplaced = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
        fix = f"Did you mean {misplaced[0]!r}?" if misplaced else suggest(key, known)
        return InputError(f"{place} has an unknown key {key!r}.", fix)
    if error["type"] == "missing":
        return InputError(f"{place} lacks {key}.", f"Add it to the file, or pass {key}=VALUE.")
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        problem = "should be a section of keys, such as " + next(k for k in _keys(Config) if k.startswith(f"{key}."))
    if not isinstance(error["input"], dict):
        problem += f", not {str(error['input'])[:80]!r}"
    return InputError(f"{place}: {key} {problem}." if key else f"{place} {problem}.", "Correct that setting.")
