"""Reads which name, attribute or keyword an error says is missing, and looks it up in the libraries' history."""

import re
from collections.abc import Mapping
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
_ATTRIBUTE = re.compile(r"(?<!odule )'(?:[\w.]+\.)?(\w+)' (?:object )?has no attribute '(\w+)'")
_KEYWORD = re.compile(r"\b((?:\w{1,80}\.)?\w{1,80})\(\) got an unexpected keyword argument '(\w+)'")
_REQUIRED = re.compile(r"\b((?:\w{1,80}\.)?\w{1,80})\(\) missing \d required [\w-]+ arguments?: '(\w+)'")
_CODE_CHARS = 300
_PREFIXES = {"flax": r"\bnnx?\.", "dm-haiku": r"\bhk\.", "optax": r"\boptax\.", "orbax-checkpoint": r"\bocp\."}
_SAID_REMOVED = re.compile(r"\b(?:removed|deprecated|no longer)\s|\b(?:removed|deprecated)(?:[.:]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class MissingName:
    name: str  # As the code wrote it.
    package: str  # The distribution that should have it.
    history: DatedName | None = None
    is_of_a_module: bool = True  # Otherwise only a class's or function's bare name ties it to that package.
    said_removed: bool = False


def _nearest(rows: list[DatedName], version: str | None, said_removed: bool) -> DatedName:
    """Of a name that went and came back, the stretch of releases that the error is about."""
    if said_removed:
        return next((each for each in reversed(rows) if each.releases.last), rows[-1])
    return next((each for each in rows if version and not each.releases.ends_before(version)), rows[-1])


def _rows_of(name: str, module_exists: bool) -> list[DatedName]:
    """A name without a row came and went with its module, if it ever existed."""
    for depth in range(1 if module_exists else name.count(".")):
        part = name.rsplit(".", depth)[0]
        rows = [each for each in dated_names(f",{part},") if each.name == part]
        if rows and (not depth or rows[-1].releases.last):
            return rows
    return []


def _of_a_module(message: str, versions: Mapping[str, str]) -> MissingName | None:
    found = next(filter(None, (re.search(pattern, message) for pattern in _OF_A_MODULE)), None)
    if not found or found.groupdict().get("name") == "_src":  # JAX has hidden that module from `jax.` at times.
        return None
    name = ".".join(filter(None, (found["module"].rstrip("."), found.groupdict().get("name"))))
    name = re.sub(r"^np\.", "numpy.", name)
    package = distribution(name)
    said_removed = bool(_SAID_REMOVED.search(message))
    # `from jax.config import config` fails on the module, and the name that it shares with an object is still there.
    rows = _rows_of(
        "jax.config.config" if name == "jax.config" and "module named" in message else name, "name" in found.groupdict()
    )
    history = _nearest(rows, versions.get(package), said_removed) if rows else None
    return MissingName(name, package, history, said_removed=said_removed)


def _of_a_member(key: str, failure: Failure) -> MissingName | None:
    """Before Python 3.10, an error names a method without its class."""
    is_method = "." not in key.partition("(")[0]
    similar = dated_names(key)
    rows = [each for each in similar if each.name == key]
    rows = rows or [each for each in similar if is_method and each.name.endswith(f".{key}")]
    # Several libraries have a jit or a scan. The code just above the error shows whose is meant.
    code = failure.line.before[-_CODE_CHARS:]
    meant = next((package for package, prefix in _PREFIXES.items() if re.search(prefix, code)), "jax")
    seen = [each for each in rows if each.package == meant] or rows
    if not seen or len({each.package for each in seen}) > 1 or len({each.releases for each in seen}) > 1:
        return None
    return MissingName(seen[0].name, seen[0].package, seen[0], is_of_a_module=False)


def missing_name(failure: Failure, versions: Mapping[str, str]) -> MissingName | None:
    if missing := _of_a_module(failure.message, versions):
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
