"""Functions of the user's, which a config names as FILE.py:FUNCTION or MODULE:FUNCTION, or Python hands over."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from meshwright.errors import InputError, first_line, suggest

_GIVEN = "python:"  # Begins the name of one that was handed over as an object.
_given: contextvars.ContextVar[dict[str, Callable[..., Any]]] = contextvars.ContextVar("given functions")


@contextlib.contextmanager
def naming_functions() -> Iterator[Callable[[Any], Any]]:
    """Yields a function that turns callables into names for a config. Those are good until the block ends."""
    given: dict[str, Callable[..., Any]] = {}

    def name_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(name_of, value))
        if not callable(value):
            return str(value) if isinstance(value, Path) else value
        own = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
        name = _GIVEN + re.sub(r"\W", "", own)
        name += f"_{len(given) + 1}" if name in given else ""
        given[name] = value
        return name

    token = _given.set(given)
    try:
        yield name_of
    finally:
        _given.reset(token)


def short_name(reference: str) -> str:
    return reference.rpartition(":")[2]


def function_from_anywhere(reference: str) -> str:
    place, _, name = reference.rpartition(":")
    return f"{Path(place).expanduser().absolute()}:{name}" if place.lower().endswith(".py") else reference


def load_function(reference: str) -> Callable[..., Any]:
    """This runs the user's file."""
    place, _, name = reference.rpartition(":")
    if reference.startswith(_GIVEN):
        given: Mapping[str, Callable[..., Any]] = _given.get({})
        if reference not in given:
            fix = "Call meshwright.finetune with it again, or save it to a file and name it as FILE.py:FUNCTION."
            raise InputError(f"The function {name} was given from Python, and is not here now.", fix)
        return given[reference]
    if not (place and name.isidentifier()):
        raise InputError(f"{reference} names no function.", "Write FILE.py:FUNCTION.")
    if place.lower().endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"There is no file {place}.", "Check the path.")
    try:
        if place.lower().endswith(".py"):
            path = Path(place).expanduser().resolve()
            module = _run_file(path, path.read_bytes())
        else:
            module = importlib.import_module(place)
    except Exception as error:
        raise InputError(f"{place} cannot be loaded: {described(error)}", "Correct it.") from error
    functions = {key: each for key, each in vars(module).items() if callable(each) and not key.startswith("__")}
    if name not in functions:
        raise InputError(f"{place} has no function {name!r}.", suggest(name, functions) if functions else "Add it.")
    return functions[name]


@functools.lru_cache(maxsize=16)
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Once for all its functions. As in a script, it can import the files beside it."""
    module = ModuleType(f"meshwright_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # A dataclass looks for its module there.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def described(error: Exception) -> str:
    """With the line of the user's code at which it arose."""
    package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        each for each in frames if not each.filename.startswith((package, sys.prefix, sys.base_prefix, "<frozen"))
    ]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"
