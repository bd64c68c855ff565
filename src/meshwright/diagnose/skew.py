"""Says which package is too old or too new for a failure, as far as the evidence goes, and which pins mend it."""

import dataclasses
import re
from typing import Literal

from meshwright.diagnose import repairs
from meshwright.diagnose.catalogue import Confidence, Finding, causes
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.failures import Failure
from meshwright.diagnose.missing_names import MissingName, missing_name
from meshwright.diagnose.package_checks import check_versions
from meshwright.diagnose.program import FailedProgram
from meshwright.diagnose.releases import (
    LIBRARIES,
    NUMERIC,
    ReleaseRange,
    distribution,
    jax_for_python,
    releases,
)

Verdict = Literal["too old", "too new", "has it", "either"]
_DEPENDENCIES = (
    "absl-py",
    "dm-tree",
    "etils",
    "jmp",
    "msgpack",
    "opt-einsum",
    "tensorstore",
    "toolz",
    "typing-extensions",
)
# The causes that say only that versions do not fit, and those that versions out of step may also look like.
_OF_A_NAME = {
    "removed-jax-api",
    "removed-numpy-api",
    "library-name-missing",
    "jax-signature-changed",
    "ml-dtypes-mismatch",
    "versions-out-of-step",
}
OF_VERSIONS = {*_OF_A_NAME, "jax-too-old", "jaxlib-interface-mismatch", "jax-half-imported", "install-mixed"}
_MAYBE_OF_VERSIONS = {
    "attribute-missing",
    "call-arguments",
    "library-failed",
    "call-outdated",
    "array-as-dataclass-default",
}
_SHOWN = {"jax": "JAX", "numpy": "NumPy", "scipy": "SciPy"}


def _packages_in(failure: Failure) -> list[str]:
    """The deepest first."""
    return [distribution(each.package) for each in reversed(failure.frames) if each.package]


def _caller(failure: Failure, provider: str) -> str | None:
    """The installed package in the deepest frame outside the provider. None if that frame is the user's."""
    for frame in reversed(failure.frames):
        if frame.is_the_users:
            return None
        if frame.package and (package := distribution(frame.package)) not in (provider, "jaxlib"):
            return package
    return None


def _named(package: str, environment: Environment) -> str:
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
    return "too old" if may_be_older or not span.first else "has it"


def _cause_id(missing: MissingName, verdict: Verdict) -> str:
    if missing.package == "ml-dtypes":
        return "ml-dtypes-mismatch"
    if missing.package == "jax" and verdict == "too old":
        return "jax-too-old"
    if missing.package == "jax":
        return "removed-jax-api" if missing.is_of_a_module else "jax-signature-changed"
    return "removed-numpy-api" if missing.package in NUMERIC and verdict == "too new" else "library-name-missing"


def _fix(missing: MissingName, span: ReleaseRange, verdict: Verdict, caller: str | None) -> str:
    pin = f'"{missing.package}{span.specifier()}"'
    if verdict == "too old":
        other_way = f", or a release of {caller} from before it used that" if caller else ""
        return f"Install {pin}{other_way}. On an old Python, pip finds only old releases."
    replacement = missing.history and missing.history.replacement
    change = f"Use {replacement} in its place" if replacement else "Change the code"
    forward = f"Upgrade {caller}" if caller else change
    return f"{forward}, or go back to {pin}." if verdict == "too new" else f"{forward}, or install {pin}."


def _dated(missing: MissingName, span: ReleaseRange, failure: Failure, environment: Environment) -> Finding | None:
    package = missing.package
    verdict = _verdict(missing, span, environment)
    caller = _caller(failure, package)
    if verdict == "has it":
        if not missing.is_of_a_module:
            return None
        finding = causes()["name-not-loaded"].finding()
        cause = f"{_named(package, environment)} has {missing.name}. {finding.cause}"
        return dataclasses.replace(finding, cause=cause, confidence="likely")
    shown = _SHOWN.get(package, package)
    user = _named(caller, environment) if caller else "The code"
    installed = _named(package, environment) if package in environment.versions else f"The installed {shown}"
    history = {
        "too old": f"which came with {shown} {span.first}. {installed} is older.",
        "too new": f"which {shown} had up to {span.last}. {installed} is newer.",
        "either": f"which only {shown} {span} had. {installed} is older or newer.",
    }
    library = caller if package == "jax" and caller in LIBRARIES and verdict != "either" else None
    state = "from another time than" if verdict == "either" else f"{verdict} for"
    is_certain = verdict != "either" and (missing.is_of_a_module or package in environment.versions)
    confidence: Confidence = "confident" if is_certain else "likely"
    return dataclasses.replace(
        causes()[_cause_id(missing, verdict)].finding(),
        title=f"This {shown} is {state} {caller or 'the code'}",
        cause=f"{user} uses {missing.name}, {history[verdict]}",
        fix=_fix(missing, span, verdict, caller),
        confidence=confidence,
        command=repairs.to_reach(package, span, environment, library, is_too_new=verdict == "too new"),
    )


def _from_missing_package(failure: Failure, environment: Environment) -> Finding | None:
    """Only for packages that are known here: a name from a log may be anyone's on PyPI."""
    found = re.search(r"No module named '(\w+)(?:(?<=orbax)\.checkpoint)?'", failure.message)
    package = distribution(found[1]) if found else ""
    if package not in (*LIBRARIES, *NUMERIC, *_DEPENDENCIES) or package in environment.versions:
        return None
    command = environment.pip("install", [package])
    if package in LIBRARIES and "jax" in environment.versions:
        command = repairs.to_reach(package, ReleaseRange(), environment) or command
    finding = causes()["package-missing"].finding()
    return dataclasses.replace(finding, cause=f"It is {package}. {finding.cause}", command=command)


def _from_missing_name(failure: Failure, environment: Environment) -> Finding | None:
    """For a name, attribute or keyword of JAX, one of its libraries, NumPy or SciPy."""
    missing = missing_name(failure, environment.versions)
    if missing is None:
        return None
    if missing.history:
        return _dated(missing, missing.history.releases, failure, environment)
    if missing.package not in ("jax", *LIBRARIES, "numpy", "scipy") or missing.said_removed:
        return None
    caller = _caller(failure, missing.package)
    is_public_use = not caller and "._" not in missing.name and bool(failure.frames)
    is_its_own_import = failure.is_during_import and _packages_in(failure)[0] == missing.package
    if is_its_own_import and failure.error_class == "ImportError":
        return dataclasses.replace(causes()["install-mixed"].finding(), confidence="likely")
    finding = causes()["name-unknown" if is_public_use else "library-name-missing"].finding()
    cause = f"{caller or 'The code'} uses {missing.name}. {finding.cause}"
    return dataclasses.replace(finding, cause=cause, confidence="likely")


def _library_out_of_step(failure: Failure, environment: Environment) -> Finding | None:
    """For the deepest library of the traceback whose installed release does not fit the installed JAX."""
    jax = environment.versions.get("jax")
    for library in (each for each in _packages_in(failure) if jax and each in LIBRARIES):
        release = releases(library).get(environment.versions.get(library, ""))
        if not release or not jax or jax in release.jax:
            continue
        is_older = release.jax.ends_before(jax)
        return dataclasses.replace(
            causes()["versions-out-of-step"].finding(),
            title=f"This {library} is too {'old' if is_older else 'new'} for this JAX",
            cause=f"{_named(library, environment)} fits JAX {release.jax}, and JAX {jax} is installed.",
            confidence="likely",
            command=repairs.to_fit_jax(library, environment, is_older),
        )
    return None


def _from_metadata(environment: Environment, cause_id: str) -> Finding | None:
    """What `doctor` would say of these versions: of that cause, or else of the first conflict."""
    faults = [each for each in check_versions(environment) if each.command and each.id != "jaxlib-missing"]
    fault = min(faults, key=lambda each: (each.id != cause_id, each.severity != "error"), default=None)
    if fault is None:
        return None
    finding = causes().get(fault.id, causes()["versions-out-of-step"]).finding()
    cause = f"{'; '.join(fault.evidence).rstrip('.')}. {finding.cause}"
    return dataclasses.replace(finding, cause=cause, confidence="likely", command=fault.command)


def _with_a_repair(finding: Finding, failure: Failure, environment: Environment) -> Finding:
    if last_release := causes()[finding.id].last_release:
        ((package, last),) = last_release.items()
        return dataclasses.replace(finding, command=repairs.to_reach(package, ReleaseRange(last=last), environment))
    conflict = _from_metadata(environment, finding.id)
    if conflict and conflict.id == finding.id != "versions-out-of-step":
        return dataclasses.replace(finding, command=conflict.command)
    if finding.id not in OF_VERSIONS | _MAYBE_OF_VERSIONS:
        return finding
    better = _library_out_of_step(failure, environment) or (conflict if finding.id in OF_VERSIONS else None)
    if better and finding.confidence == "confident":
        return dataclasses.replace(finding, cause=f"{better.cause} {finding.cause}", command=better.command)
    library = _caller(failure, "jax") if finding.id in OF_VERSIONS and finding.confidence == "confident" else None
    return better or (
        dataclasses.replace(finding, cause=f"It failed in {library}. {finding.cause}") if library else finding
    )


def with_versions(finding: Finding | None, failure: Failure, program: FailedProgram) -> Finding | None:
    """Puts what the libraries' history and the installed versions show in the place of a general answer."""
    environment = program.environment
    is_general = finding is None or finding.id in {*_OF_A_NAME, *_MAYBE_OF_VERSIONS, "package-missing"}
    if is_general and program.framework in (None, "jax"):
        finding = _from_missing_package(failure, environment) or _from_missing_name(failure, environment) or finding
    return _with_a_repair(finding, failure, environment) if finding and not finding.command else finding
