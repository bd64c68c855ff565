"""A program that was written against a release keeps working: its functions, flags and settings are all still there.

Each fact is a line in `released/`. Lines may be added, and never changed or removed.
"""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import meshwright
from meshwright.cli import main, switches
from meshwright.config.load import AnyConfig, preset_names

RELEASED_FLAGS = Path(__file__).parent / "released/flags.txt"


def describe_call(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} at position {position}"
        if each.kind is each.VAR_KEYWORD:  # They are an Unpack of a TypedDict.
            yield from (f"{name} takes {key}" for keys in get_args(each.annotation) for key in keys.__annotations__)
        elif each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{name} takes {each.name}, by default {each.default!r}"
    yield f"{name} needs only ({', '.join(required)})"


def describe_class(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in (each for each in [*vars(kind), *fields] if not each.startswith("_")):
        yield f"{name} has {member}"
        if inspect.isfunction(method := getattr(kind, member, None)):
            yield from describe_call(f"{name}.{member}", method)


def test_python(check_kept):
    lines = []
    for name in meshwright.__all__:
        value = getattr(meshwright, name)
        lines.append(f"meshwright has {name}")
        lines += describe_class(name, value) if inspect.isclass(value) else describe_call(name, value)
    check_kept("python", lines)


def describe_command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} takes {each.name} at position {position}" for position, each in enumerate(arguments))
    required = [each.name for each in command.params if each.required]
    yield f"{name} needs only ({', '.join(required)})"
    for released in re.findall(rf"(?m)^{name} needs only \((.*)\)$", RELEASED_FLAGS.read_text()):
        if set(required) <= set(released.split(", ")):  # To need less breaks no program.
            yield f"{name} needs only ({released})"
    for option in command.params:
        for flag in () if option in arguments else (*option.opts, *option.secondary_opts):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            yield f"{name} {flag}{value}, by default {option.default!r}"


def test_flags(check_kept):
    commands = typer.main.get_command(main._app(main.COMMANDS)).commands
    lines = [line for name, command in commands.items() for line in describe_command(name, command)]
    early = [option for option in commands["train"].params if option.name in switches._DEBUGGING | switches._HOSTS]
    lines += [f"before JAX starts: {flag}" for option in early for flag in option.opts]
    check_kept("flags", lines)


def describe_settings(prefix, section):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := [each for each in kinds if inspect.isclass(each) and issubclass(each, BaseModel)]:
            yield from describe_settings(f"{prefix}{name}.", inner[0])
        else:  # A run's config.json may lack a setting, so its default is a part of the stored format too.
            yield f"{prefix}{name}" + ("" if field.is_required() else f" = {field.default!r}")


def test_settings_and_presets(check_kept):
    lines = [f"preset {name}" for name in preset_names()]
    for config in get_args(AnyConfig):
        lines += describe_settings(f"{config.model_fields['recipe'].default}: ", config)
    check_kept("settings", lines)
