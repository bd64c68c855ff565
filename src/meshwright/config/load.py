"""Reads a config from a preset or a TOML, YAML or JSON file, with `key=value` overrides on top."""

import copy
import functools
import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from meshwright.compat.mtj.config import MtjConfig, is_mtj
from meshwright.compat.mtj.settings import known_keys, split_overrides, to_settings
from meshwright.config.classify import ClassifyConfig
from meshwright.config.contrastive import ContrastiveConfig
from meshwright.config.diffusion import DiffusionConfig
from meshwright.config.imagen_pytorch import from_imagen_pytorch, is_imagen_pytorch
from meshwright.config.language import LanguageConfig
from meshwright.config.pairs import PairsConfig
from meshwright.config.run import RunConfig
from meshwright.config.trl_names import advice_for
from meshwright.errors import InputError, suggest
from meshwright.io.buckets import locate
from meshwright.io.files import read_text, without_repeats

Model = TypeVar("Model", bound=BaseModel)
Settings = TypeVar("Settings", bound=RunConfig)
AnyConfig = LanguageConfig | ClassifyConfig | ContrastiveConfig | PairsConfig | DiffusionConfig

_RECIPES: dict[str, type[AnyConfig]] = {each.model_fields["recipe"].default: each for each in get_args(AnyConfig)}
# For a config without a `recipe`, by the start of a name such as vatt-base.
_RECIPE_BY_NAME = {"coatnet": "classify", "vatt": "contrastive", "imagen": "diffusion"}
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
    "config": "model.config",
    "reward": "reward.functions",
    "teacher": "distill.teacher",
    "loss": "loss_function",
}


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys."""
    result = {}
    for key, value in values.items():
        result.update(flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return result


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def _preset(name: str) -> dict[str, Any]:
    values = read_settings(_PRESETS / f"{name}.toml")
    return overridden(_preset(values.pop("extends")), flattened(values)) if "extends" in values else values


def load_config(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> AnyConfig:
    if isinstance(source, Mapping):
        values = dict(source)
        place = "The config"
        folder = Path()
    else:
        path = locate(source)
        if path.is_file():
            values = {key: value for key, value in read_settings(path).items() if key not in RECORD_KEYS}
        elif str(source).lower() in preset_names():
            values = _preset(str(source).lower())
        else:
            raise InputError(f"{source} is neither a config file nor a preset.", suggest(str(source), preset_names()))
        place = f"The config {source}"
        folder = path.parent
    if is_imagen_pytorch(values):
        values = overridden({}, from_imagen_pytorch(values, overrides, place))
    theirs, ours = split_overrides(overrides)
    if is_mtj(values):
        mtj = validated(MtjConfig, known_keys(values, place) | theirs, place)
        values = to_settings(mtj, place, folder)
        overrides = ours
    elif isinstance(values.get("mtj"), dict) and theirs:  # A run's own config, with the original's keys changed.
        before, after = (
            flattened(to_settings(validated(MtjConfig, values["mtj"] | changes, place), place, folder))
            for changes in ({}, theirs)
        )
        overrides = {key: value for key, value in after.items() if value != before.get(key)} | ours
    if values.get("mtj") and overrides.get("model.path"):
        overrides = {**overrides, "model.architecture": None}
    return build_config(values, overrides, place)


def train_config(
    source: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any],
    tune_model_path: str | Path | None,
    fresh_opt: bool,
) -> AnyConfig:
    """With the two flags of mesh-transformer-jax's `device_train.py`."""
    flags = {"model.path": tune_model_path and str(tune_model_path), "start.fresh_opt": fresh_opt}
    if tune_model_path is not None and not str(tune_model_path).strip():
        raise InputError("--tune-model-path is empty.", "Name a checkpoint, or leave the option out.")
    return load_config(source, {key: value for key, value in flags.items() if value} | dict(overrides))


def read_mtj_config(source: str | Path | Mapping[str, Any]) -> MtjConfig:
    """From the original's JSON, or from the config.json of a run that was made with one."""
    if isinstance(source, Mapping):
        values = dict(source)
        place = "The config"
    elif locate(source).is_file():
        values = read_settings(locate(source))
        place = f"The config {source}"
    else:
        raise InputError(
            f"There is no config file {source}.", "Give --config the JSON that the model was trained with."
        )
    values = values.get("mtj") or values
    if not is_mtj(values):
        raise InputError(
            f"{place} is not one of mesh-transformer-jax: it has no d_model or n_vocab.",
            "Other models need no --config.",
        )
    return validated(MtjConfig, known_keys(values, place), place)


def finetune_config(
    model: str | Path,
    paths: Sequence[str],
    flags: Mapping[str, Any],
    settings: Mapping[str, Any],
    recipe: str = "language",
) -> AnyConfig:
    known = set(_keys(_RECIPES[recipe]))
    for flag, key in _FLAG_KEYS.items():
        if flags.get(flag) is not None and key not in known:
            takers = "pretrained language, vision and diffusion models" if flag == "lora" else "language models"
            raise InputError(f"--{flag.replace('_', '-')} is for {takers}, and {model} is not one.", "Leave it out.")
    values = {"recipe": recipe, "model": {"path": str(model)}, "data": {"path": list(paths)}}
    return build_config(values, {**settings_of(flags), **settings}, "The command")


def settings_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` are `finetune`'s short names for settings. Those that are None were not given."""
    return {_FLAG_KEYS.get(flag, flag): value for flag, value in flags.items() if value is not None}


class _YamlLoader(yaml.SafeLoader):
    """Of a key that is repeated, PyYAML would keep the last value alone."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"the key {key.value!r} comes a second time on line {key.start_mark.line + 1}.")
                seen.add(key.value)
        return mapping


# No setting is a date, and a folder may be named like one.
_YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


_PARSERS: dict[str, Any] = {
    ".toml": tomllib.loads,
    ".json": functools.partial(json.loads, object_pairs_hook=without_repeats),
    ".yaml": functools.partial(yaml.load, Loader=_YamlLoader),
    ".yml": functools.partial(yaml.load, Loader=_YamlLoader),
}


def is_config_name(name: str) -> bool:
    return name.lower().endswith(tuple(_PARSERS))


def read_settings(path: Path) -> dict[str, Any]:
    """A config file's values as they stand there, unchecked."""
    suffix = path.suffix.lower()
    if suffix not in _PARSERS or path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is not a config: those are .toml, .yaml or .json files of at most 1 MiB.",
            "To train on a data file, use: meshwright finetune MODEL DATA --out RUN",
        )
    text = read_text(path)
    try:
        values = _PARSERS[suffix](text)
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


def build_config(values: Mapping[str, Any], overrides: Mapping[str, Any], place: str) -> AnyConfig:
    merged: dict[str, Any] = {"model": {}, "data": {}} | overridden(values, overrides)
    implied = "language"
    if isinstance(merged["model"], dict) and "name" in merged["model"]:
        family = str(merged["model"]["name"]).strip().lower().partition("-")[0]
        implied = _RECIPE_BY_NAME.get(family, "classify")
    recipe = str(merged.get("recipe", implied)).strip().lower()
    if recipe not in _RECIPES:
        raise InputError(f"{place}: there is no recipe {recipe[:80]!r}.", suggest(recipe, _RECIPES))
    return validated(_RECIPES[recipe], merged, place)


def revised(config: Settings, changes: Mapping[str, Any]) -> Settings:
    return validated(type(config), overridden(config.model_dump(), changes), "The config")


def with_changes(values: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A section in `changes` replaces only the keys that it has."""
    changes = changes or {}
    new_sections: dict[str, Any] = {
        key: {} for key, value in changes.items() if key not in values and isinstance(value, dict)
    }
    return overridden({**values, **new_sections}, flattened(changes))


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` has dotted keys."""
    merged = copy.deepcopy(dict(values))
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if overrides.get(one) is not None:
            merged.pop(other, None)
    for key, value in overrides.items():
        *parents, last = key.split(".")
        target = merged
        for parent in parents:
            if not isinstance(target.get(parent), dict):
                target[parent] = {}
            target = target[parent]
        target[last] = str(value) if isinstance(value, Path) else value
    return merged


def validated(model: type[Model], values: Mapping[str, Any], place: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the spelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explain(first, model, place) from error


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")


def _explain(error: Mapping[str, Any], model: type[BaseModel], place: str) -> InputError:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        known = list(_keys(model))
        misplaced = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
        fix = f"Did you mean {misplaced[0]!r}?" if misplaced else suggest(key, known)
        if len(misplaced) != 1 or key == "epsilon":  # TRL's epsilon is not Adam's.
            fix = advice_for(key.rpartition(".")[2]) or fix
        return InputError(f"{place} has an unknown key {key!r}.", fix)
    if error["type"] == "missing":
        return InputError(f"{place} lacks {key}.", f"Add it to the file, or pass {key}=VALUE.")
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        examples = (f", such as {each}" for each in _keys(model) if each.startswith(f"{key}."))
        problem = "should be a section of keys" + next(examples, "")
    if not isinstance(error["input"], dict):
        problem += f", not {str(error['input'])[:80]!r}"
    return InputError(f"{place}: {key} {problem}." if key else f"{place} {problem}.", "Correct that setting.")
