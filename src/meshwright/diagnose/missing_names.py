"""Reads which name, attribute or keyword an error says is missing, and looks it up in the libraries' history."""

import re
from dataclasses import dataclass

from meshwright.diagnose.failures import Failure
from meshwright.diagnose.releases import DatedName, ReleaseRange, dated_names, distribution, releases

_Q = r"[^\w\s]?"  # A quotation mark, which a web page may have curled or dropped.
_OF_A_MODULE = (
    rf"[Mm]odule {_Q}(?P<module>[\w.]+){_Q} has no attribute {_Q}(?P<name>\w+)",
    rf"cannot import name {_Q}(?P<name>\w+){_Q} from {_Q}(?:partially initialized module ')?(?P<module>[\w.]+)",
    rf"No module named {_Q}(?P<module>\w+\.[\w.]+)",
    r"\b(?P<module>(?:jax|flax|optax|np)\.[\w.]+)`?(?:\(\))? (?:was|is|has been) (?:removed|deprecated)",
)
_ATTRIBUTE = re.compile(r"'(?:[\w.]+\.)?(\w+)' (?:object )?has no attribute '(\w+)'")
_KEYWORD = re.compile(r"((?:\w+\.)?\w+)\(\) got an unexpected keyword argument '(\w+)'")
_REQUIRED = re.compile(r"((?:\w+\.)?\w+)\(\) missing \d required [\w-]+ arguments?: '(\w+)'")
_CODE_CHARS = 300
_PREFIXES = {"flax": r"\bnnx?\.", "dm-haiku": r"\bhk\.", "optax": r"\boptax\.", "orbax-checkpoint": r"\bocp\."}
_SAID_REMOVED = re.compile(r"removed|deprecated|no longer", re.IGNORECASE)


@dataclass(frozen=True)
class MissingName:
    name: str  # As the code wrote it.
    package: str  # The distribution that should have it.
    history: DatedName | None = None
    is_of_a_module: bool = True  # Otherwise only a class's or function's bare name ties it to that package.
    said_removed: bool = False


def _history_of(name: str) -> DatedName | None:
    """A name without a row came and went with its module, if it ever existed."""
    for depth in range(name.count(".")):
        rows = dated_names().get(name.rsplit(".", depth)[0])
        if rows and (not depth or rows[0].releases.last):
            return rows[0]
    return None


def _of_a_module(message: str) -> MissingName | None:
    found = next(filter(None, (re.search(pattern, message) for pattern in _OF_A_MODULE)), None)
    if not found:
        return None
    name = ".".join(filter(None, (found["module"].rstrip("."), found.groupdict().get("name"))))
    name = re.sub(r"^np\.", "numpy.", name)
    # `from jax.config import config` fails on the module, and the name that it shares with an object is still there.
    history = _history_of("jax.config.config" if name == "jax.config" and "module named" in message else name)
    return MissingName(name, distribution(name), history, said_removed=bool(_SAID_REMOVED.search(message)))


def _of_a_member(key: str, failure: Failure) -> MissingName | None:
    """Before Python 3.10, an error names a method without its class."""
    is_method = "." not in key.partition("(")[0]
    rows = dated_names().get(key, [])
    rows = rows or [
        each for name, some in dated_names().items() if is_method and name.endswith(f".{key}") for each in some
    ]
    # Several libraries have a jit or a scan. The code just above the error shows whose is meant.
    code = failure.line.before[-_CODE_CHARS:]
    meant = next((package for package, prefix in _PREFIXES.items() if re.search(prefix, code)), "jax")
    seen = [each for each in rows if each.package == meant] or rows
    if not seen or len({each.package for each in seen}) > 1 or len({each.releases for each in seen}) > 1:
        return None
    return MissingName(seen[0].name, seen[0].package, seen[0], is_of_a_module=False)


def missing_name(failure: Failure) -> MissingName | None:
    if missing := _of_a_module(failure.message):
        return missing
    if found := _ATTRIBUTE.search(failure.message):
        return _of_a_member(f"{found[1]}.{found[2]}", failure)
    if found := _KEYWORD.search(failure.message):
        return _of_a_member(f"{found[1]}({found[2]}=)", failure)
    found = _REQUIRED.search(failure.message)
    added = found and _of_a_member(f"{found[1]}({found[2]}=)", failure)
    if not (added and added.history and added.history.releases.first):
        return None
    return _without(added.history)


def _without(argument: DatedName) -> MissingName | None:
    """A call that leaves out an argument is in the releases from before that argument came."""
    earlier = [each for each in releases(argument.package) if argument.releases.starts_after(each)]
    function, _, keyword = argument.name.removesuffix("=)").partition("(")
    name = f"{function}() without its argument {keyword}"
    history = DatedName(argument.package, name, ReleaseRange(last=earlier[-1]))
    return MissingName(name, argument.package, history, is_of_a_module=False)
