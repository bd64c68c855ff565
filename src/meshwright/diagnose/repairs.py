"""Decides which package moves to mend a version fault, and writes the command. None if this Python has no such set."""

import re
from collections.abc import Mapping

from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.package_checks import OLDEST_JAXLIB_ON_PYPI, jax_pins
from meshwright.diagnose.pins import matching_pins
from meshwright.diagnose.releases import NUMERIC, ReleaseRange, jax_for_python, numbers, oldest_for_python, releases

Wanted = Mapping[str, ReleaseRange]


def _moved(package: str, environment: Environment, forward: bool) -> Wanted | None:
    """The releases on one side of the installed one."""
    installed = numbers(environment.versions.get(package, ""))
    side = [each for each in releases(package) if (numbers(each) > installed if forward else numbers(each) < installed)]
    return {package: ReleaseRange(side[0], side[-1])} if side else None


def _held(package: str, environment: Environment) -> Wanted:
    version = environment.versions.get(package, "")
    return {package: ReleaseRange(version, version)}


def _first_that_resolves(environment: Environment, *choices: Wanted | None) -> str | None:
    pins = (matching_pins(environment, wanted) for wanted in choices if wanted is not None)
    found = next(filter(None, pins), None)
    return environment.pip("install", found) if found else None


def is_out_of_reach(package: str, span: ReleaseRange, environment: Environment) -> bool:
    """Whether none of these releases has a wheel on PyPI for this Python, or is new enough for this JAX."""
    if package == "jax":
        possible = jax_for_python(environment.python)
        is_too_new = bool(possible.last) and span.starts_after(possible.last)
        return is_too_new or any(map(span.ends_before, (OLDEST_JAXLIB_ON_PYPI, possible.first)))
    asked = environment.requirements("jax").get(package, "")
    floors = [*re.findall(r">=([\d.]+)", asked), oldest_for_python(package, environment.python)]
    return any(map(span.ends_before, floors))


def to_fit_jax(library: str, environment: Environment, is_older: bool) -> str | None:
    """The older of the library and JAX moves forward if it can. Otherwise the newer goes back."""
    choices = [_moved(library, environment, forward=is_older), _held(library, environment)]
    return _first_that_resolves(environment, *(choices if is_older else reversed(choices)))


def to_reach(
    package: str, span: ReleaseRange, environment: Environment, library: str | None = None, is_too_new: bool = False
) -> str | None:
    """Moves the package into those releases, unless a library that needs JAX there is better moved itself."""
    knows_jax = "jax" in environment.versions
    if package in NUMERIC and is_out_of_reach(package, span, environment):
        return None
    if package in NUMERIC:
        neighbours = [name for name in NUMERIC if name != package and name in environment.versions]
        held = jax_pins(environment) if knows_jax else []
        return environment.pip("install", [package + span.specifier(), *neighbours, *held])
    if not knows_jax and library and is_too_new:
        return environment.pip("install", ["--upgrade", library])
    if not knows_jax:
        pins = [each + span.specifier() for each in (["jax", "jaxlib"] if package == "jax" else [package])]
        return None if is_out_of_reach(package, span, environment) else environment.pip("install", pins)
    if library is None:
        return _first_that_resolves(environment, {package: span})
    if is_too_new:
        return _first_that_resolves(environment, _moved(library, environment, forward=True), {package: span})
    with_the_library = {package: span, **_held(library, environment)}
    return _first_that_resolves(environment, with_the_library, _moved(library, environment, forward=False))
