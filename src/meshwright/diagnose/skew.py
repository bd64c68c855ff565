"""Brings the installed versions to bear on a finding: what does not fit, and the command that mends it."""

import dataclasses
import re

from meshwright.diagnose import repairs
from meshwright.diagnose.catalogue import Finding, causes
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.dating import calling_package, from_missing_name, named, packages_in
from meshwright.diagnose.failures import Failure
from meshwright.diagnose.package_checks import check_versions
from meshwright.diagnose.program import FailedProgram
from meshwright.diagnose.releases import (
    LIBRARIES,
    NUMERIC,
    ReleaseRange,
    distribution,
    releases,
)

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


def _from_missing_package(failure: Failure, environment: Environment) -> Finding | None:
    """Only for packages that are known here: a name from a log may be anyone's on PyPI."""
    found = re.search(r"No module named '(\w+)(?:(?<=orbax)\.checkpoint)?'", failure.message)
    package = distribution(found[1]) if found else ""
    if package not in ("jax", *LIBRARIES, *NUMERIC, *_DEPENDENCIES) or package in environment.versions:
        return None
    command = environment.pip("install", [package])
    if package in LIBRARIES and "jax" in environment.versions:
        command = repairs.to_reach(package, ReleaseRange(), environment) or command
    finding = causes()["package-missing"].finding()
    return dataclasses.replace(finding, cause=f"It is {package}. {finding.cause}", command=command)


def _library_out_of_step(failure: Failure, environment: Environment) -> Finding | None:
    """For the deepest library of the traceback whose installed release does not fit the installed JAX."""
    jax = environment.versions.get("jax")
    for library in (each for each in packages_in(failure) if jax and each in LIBRARIES):
        release = releases(library).get(environment.versions.get(library, ""))
        if not release or not jax or jax in release.jax:
            continue
        is_older = release.jax.ends_before(jax)
        return dataclasses.replace(
            causes()["versions-out-of-step"].finding(),
            title=f"This {library} is too {'old' if is_older else 'new'} for this JAX",
            cause=f"{named(library, environment)} fits JAX {release.jax}, and JAX {jax} is installed.",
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
    library = (
        calling_package(failure, "jax") if finding.id in OF_VERSIONS and finding.confidence == "confident" else None
    )
    return better or (
        dataclasses.replace(finding, cause=f"It failed in {library}. {finding.cause}") if library else finding
    )


def with_versions(finding: Finding | None, failure: Failure, program: FailedProgram) -> Finding | None:
    """Puts what the libraries' history and the installed versions show in the place of a general answer."""
    environment = program.environment
    is_general = finding is None or finding.id in {*_OF_A_NAME, *_MAYBE_OF_VERSIONS, "package-missing"}
    if is_general and program.framework in (None, "jax"):
        finding = _from_missing_package(failure, environment) or from_missing_name(failure, environment) or finding
    return _with_a_repair(finding, failure, environment) if finding and not finding.command else finding
