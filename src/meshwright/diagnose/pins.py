"""Chooses releases of JAX and its libraries that go together, as near as can be to those that are installed."""

from collections.abc import Mapping
from datetime import date, timedelta

from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.package_checks import OLDEST_JAXLIB_ON_PYPI, pins_of_jax
from meshwright.diagnose.releases import (
    LIBRARIES,
    PackageRelease,
    ReleaseRange,
    jax_for_python,
    numbers,
    releases,
)

# Names alone do not show every break, so a library is kept only beside a JAX of about its own time.
_KEPT_APART = timedelta(days=365)
_SAME_TIME = timedelta(days=30)
_NUMPY_LEAD = timedelta(days=180)  # JAX is tested with the next NumPy and SciPy before they come out.
_BROUGHT_BY = {"flax": ("optax", "orbax-checkpoint"), "optax": ("chex",)}


def _day(release: PackageRelease) -> date:
    return date.fromisoformat(release.date)


def _library_for(
    name: str, jax: PackageRelease, environment: Environment, wanted: ReleaseRange | None
) -> PackageRelease | None:
    """The installed release if it will do, or else the newest of that JAX's time."""
    fitting = [
        each
        for each in releases(name).values()
        if jax.version in each.jax and each.version in (wanted or ReleaseRange())
        if not environment.python or numbers(environment.python) >= numbers(each.python)
    ]
    installed = releases(name).get(environment.versions.get(name, ""))
    if installed and installed in fitting and abs(_day(installed) - _day(jax)) <= _KEPT_APART:
        return installed
    of_its_time = [each for each in fitting if _day(each) <= _day(jax) + _SAME_TIME]
    return of_its_time[-1] if of_its_time else next(iter(fitting), None)


def _libraries_for(
    jax: PackageRelease, environment: Environment, wanted: Mapping[str, ReleaseRange]
) -> list[str] | None:
    """None if one of them has no release for this JAX."""
    pins = {}
    for name in LIBRARIES:
        if name not in environment.versions and name not in wanted:
            continue
        chosen = _library_for(name, jax, environment, wanted.get(name))
        if chosen is None:
            return None
        if chosen.version != environment.versions.get(name) or name in wanted:
            pins[name] = f"{name}=={chosen.version}"
    for parent, children in _BROUGHT_BY.items():  # Left alone, these would come in their newest releases.
        for name in (each for each in children if parent in pins and each not in environment.versions):
            if chosen := _library_for(name, jax, environment, None):
                pins.setdefault(name, f"{name}<={chosen.version}")
    return list(pins.values())


def _numeric_for(jax: PackageRelease, environment: Environment) -> list[str]:
    """Holds NumPy and SciPy below their first minor release that this JAX cannot have known."""
    pins = []
    for name in ("numpy", "scipy"):
        minors = (each for each in releases(name).values() if each.version.endswith(".0"))
        unknown = next((each.version for each in minors if _day(each) > _day(jax) + _NUMPY_LEAD), None)
        if unknown and name in environment.versions:
            pins.append(f"{name}<{unknown.removesuffix('.0')}")
    return pins


def _jax_candidates(environment: Environment, wanted: Mapping[str, ReleaseRange]) -> list[PackageRelease]:
    """The installed one first, as its plugins and the driver are known to work. Then by nearness to what is wanted."""
    installed = releases("jax").get(environment.versions.get("jax", ""))
    allowed = [
        each
        for each in releases("jax").values()
        if each.version in wanted.get("jax", ReleaseRange())
        if each is installed or numbers(each.version) >= numbers(OLDEST_JAXLIB_ON_PYPI)
        if not environment.python or each.version in jax_for_python(environment.python)
    ]
    held = [releases(name).get(each.first) for name, each in wanted.items() if each.first == each.last]
    anchor = next(filter(None, [*held, installed]), None)
    day = _day(anchor) if anchor else date.max
    if not any(held) and allowed and _day(allowed[0]) > day:  # Code that uses one new name may use later ones too.
        day = _day(allowed[0]) + _KEPT_APART / 2
    return sorted(allowed, key=lambda each: (each is not installed, abs(_day(each) - day)))


def matching_pins(environment: Environment, wanted: Mapping[str, ReleaseRange]) -> list[str] | None:
    """Pins for a set in which each package of `wanted` is in its range. None if this Python has no such set."""
    for jax in _jax_candidates(environment, wanted):
        libraries = _libraries_for(jax, environment, wanted)
        if libraries is not None:
            return [*libraries, *pins_of_jax(environment, jax.version), *_numeric_for(jax, environment)]
    return None
