"""Says which package is too old or too new for a missing name, as far as the evidence goes."""

import dataclasses
from typing import Literal

from meshwright.diagnose import repairs
from meshwright.diagnose.catalogue import Finding, causes
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.failures import Failure
from meshwright.diagnose.missing_names import MissingName, missing_name
from meshwright.diagnose.releases import LIBRARIES, NUMERIC, ReleaseRange, distribution, jax_for_python, releases

Verdict = Literal["too old", "too new", "has it", "either"]
_SHOWN = {"jax": "JAX", "numpy": "NumPy", "scipy": "SciPy"}


def packages_in(failure: Failure) -> list[str]:
    """The deepest first."""
    return [distribution(each.package) for each in reversed(failure.frames) if each.package]


def calling_package(failure: Failure, provider: str) -> str | None:
    """The installed package in the deepest frame outside the provider. None if that frame is the user's."""
    for frame in reversed(failure.frames):
        if frame.is_the_users:
            return None
        if frame.package and (package := distribution(frame.package)) not in (provider, "jaxlib"):
            return package
    return None


def named(package: str, environment: Environment) -> str:
    return f"{_SHOWN.get(package, package)} {environment.versions.get(package, '')}".strip()


def _verdict(missing: MissingName, span: ReleaseRange, environment: Environment) -> Verdict:
    if version := environment.versions.get(missing.package):
        return "too old" if span.starts_after(version) else "too new" if span.ends_before(version) else "has it"
    if missing.said_removed and span.last:
        return "too new"
    possible = jax_for_python(environment.python) if missing.package == "jax" and environment.python else ReleaseRange()
    may_be_newer = span.last and (not possible.last or span.ends_before(possible.last))
    may_be_older = span.first and (not possible.first or span.starts_after(possible.first))
    if may_be_newer and may_be_older:
        return "either"
    if may_be_newer:
        return "too new"
    return "too old" if may_be_older else "has it"


def _cause_id(missing: MissingName, verdict: Verdict) -> str:
    if missing.package == "ml-dtypes":
        return "ml-dtypes-mismatch"
    if missing.package == "jax" and verdict == "too old":
        return "jax-too-old"
    if missing.package == "jax":
        return "removed-jax-api" if missing.is_of_a_module else "jax-signature-changed"
    return "removed-numpy-api" if missing.package in NUMERIC and verdict == "too new" else "library-name-missing"


def _fix(
    missing: MissingName, span: ReleaseRange, verdict: Verdict, caller: str | None, environment: Environment
) -> str:
    pin = f'"{missing.package}{span.specifier()}"'
    is_out_of_reach = repairs.is_out_of_reach(missing.package, span, environment)
    if verdict == "too old":
        other_way = f", or a release of {caller} from before it used that" if caller else ""
        python = releases(missing.package).get(span.first)
        needs = f" That release needs Python {python.python} or later." if python and python.python else ""
        return f"Install {pin}{other_way}.{needs}"
    replacement = missing.history and missing.history.replacement
    if caller:
        forward = f"Upgrade {caller} to a release that uses {replacement}" if replacement else f"Upgrade {caller}"
    else:
        forward = f"Use {replacement} in its place" if replacement else "Change the code"
    if is_out_of_reach:
        return f"{forward}. A release that has it no longer installs beside this Python and these packages."
    return f"{forward}, or go back to {pin}." if verdict == "too new" else f"{forward}, or install {pin}."


def _has_moved_on(caller: str | None, span: ReleaseRange, environment: Environment) -> bool:
    """Whether the installed library needs a JAX from after the name went, and so cannot be the one in the log."""
    release = releases(caller).get(environment.versions.get(caller, "")) if caller in LIBRARIES and caller else None
    return bool(release and release.jax.first and span.ends_before(release.jax.first))


def _doubt(missing: MissingName, verdict: Verdict, failure: Failure, environment: Environment) -> str | None:
    """What else it may be, or nothing to add if the sentence before says so. None if it is certain."""
    if missing.package in environment.versions:
        return None
    if not missing.is_of_a_module or verdict == "either":
        return ""
    if verdict == "too old" and failure.error_class not in ("ImportError", "ModuleNotFoundError"):
        return " Or it is a submodule that was not imported."
    if not failure.frames and not missing.said_removed:
        return " Or its own files are from two releases, if the import is its own."
    return None


def _dated(missing: MissingName, span: ReleaseRange, failure: Failure, environment: Environment) -> Finding | None:
    package = missing.package
    verdict = _verdict(missing, span, environment)
    caller = calling_package(failure, package)
    user = named(caller, environment) if caller else "The code"
    if verdict == "has it":
        which = named(package, environment) if package in environment.versions else "Every JAX for this Python"
        fact = f"{which} has {missing.name}."
        return _likely("name-not-loaded", fact) if missing.is_of_a_module else None
    if package == "jax" and verdict == "too new" and _has_moved_on(caller, span, environment):
        return _likely("log-outdated", f"{user} does not use {missing.name}.")
    shown = _SHOWN.get(package, package)
    installed = named(package, environment) if package in environment.versions else f"The installed {shown}"
    history = {
        "too old": f"which came with {shown} {span.first}. {installed} is older.",
        "too new": f"which {shown} had up to {span.last}. {installed} is newer.",
        "either": f"which only {shown} {span} had. {installed} is older or newer.",
    }
    library = caller if package == "jax" and caller in LIBRARIES and verdict != "either" else None
    state = "from another time than" if verdict == "either" else f"{verdict} for"
    doubt = _doubt(missing, verdict, failure, environment)
    return dataclasses.replace(
        causes()[_cause_id(missing, verdict)].finding(),
        title=f"This {shown} is {state} {caller or 'the code'}",
        cause=f"{user} uses {missing.name}, {history[verdict]}{doubt or ''}",
        fix=_fix(missing, span, verdict, caller, environment),
        confidence="confident" if doubt is None else "likely",
        command=repairs.to_reach(package, span, environment, library, is_too_new=verdict == "too new"),
    )


def _likely(cause_id: str, fact: str) -> Finding:
    finding = causes()[cause_id].finding()
    return dataclasses.replace(finding, cause=f"{fact} {finding.cause}", confidence="likely")


def from_missing_name(failure: Failure, environment: Environment) -> Finding | None:
    """For a name, attribute or keyword of JAX, one of its libraries, NumPy or SciPy."""
    missing = missing_name(failure, environment.versions)
    if missing is None:
        return None
    if missing.history:
        return _dated(missing, missing.history.releases, failure, environment)
    if missing.package not in ("jax", *LIBRARIES, "numpy", "scipy") or missing.said_removed:
        return None
    caller = calling_package(failure, missing.package)
    use = f"{caller or 'The code'} uses {missing.name}."
    if failure.error_class == "ImportError" and failure.is_during_import and packages_in(failure)[0] == missing.package:
        return _likely("install-mixed", f"It lacks {missing.name}.")
    is_public_use = not caller and "._" not in missing.name and bool(failure.frames)
    return _likely("name-unknown" if is_public_use else "library-name-missing", use)
