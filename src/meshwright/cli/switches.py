"""Options that must take effect before JAX starts, and so are applied around a command, not inside it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from meshwright.io.variables import exported
from meshwright.parallel import cluster, debugging

_DEBUGGING = {
    "debug_nans": (bool, "Find the operation that first gives a NaN."),
    "debug_no_jit": (bool, "Run one operation at a time."),
    "debug_hlo": (Path | None, "Write XLA's programs into this folder."),
    "debug_profile": (Path | None, "Write a profile of the first steps into this folder."),
}
_HOSTS = {
    "coordinator": (str | None, "The ADDRESS:PORT of host 0."),
    "num_hosts": (str | None, "How many hosts there are."),
    "host_id": (str | None, "This host's number, from 0."),
    "join_timeout": (str | None, "Seconds to wait for the other hosts to join."),
    "hang_timeout": (str | None, "Seconds without a step after which a host gives up."),
    "job_id": (str | None, None),  # `launch` passes it.
}


def with_switches(command: Callable[..., None], computes: bool, on_hosts: bool) -> Callable[..., None]:
    """The command with more options, which Typer reads from its signature."""

    @functools.wraps(command)
    def switched(**arguments: Any) -> None:
        debug = [arguments.pop(name) for name in _DEBUGGING]
        given = {cluster.VARIABLES[_flag(name)]: arguments.pop(name) for name in _HOSTS if on_hosts}
        with exported({name: value for name, value in given.items() if value is not None}), debugging.switched(*debug):
            command(**arguments)

    added = _parameters(_DEBUGGING, "Debugging", hidden=not computes)
    if on_hosts:
        added += _parameters(_HOSTS, "Several hosts (a TPU pod, Slurm and Open MPI supply the first three)")
    parameters = [*inspect.signature(command).parameters.values(), *added]
    switched.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    switched.__annotations__ = {each.name: each.annotation for each in parameters}
    return switched


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameters(options: Mapping[str, tuple[Any, str | None]], panel: str, hidden: bool = False) -> list[Any]:
    parameters = []
    for name, (kind, text) in options.items():
        option = Option(_flag(name), help=text, rich_help_panel=panel, hidden=hidden or text is None)
        default = False if kind is bool else None
        annotation = Annotated[kind, option]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return parameters
