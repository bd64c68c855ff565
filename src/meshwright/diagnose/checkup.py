"""What `doctor` knows of an environment, and the form of what it finds."""

import contextlib
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Fault:
    """An `error` stops programs now; a `warning` will stop some, or slow them."""

    id: str
    severity: Severity
    title: str
    cause: str
    fix: str
    evidence: list[str]
    command: str | None = None


def within(version: str, specifier: str) -> bool:
    with contextlib.suppress(InvalidSpecifier, ValueError):
        return SpecifierSet(specifier).contains(version, prereleases=True)
    return True


class Environment:
    """An interpreter and its packages, as the probe listed them."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.executable: str = facts["executable"]
        self.python: str = facts["python"]
        self.system = facts["system"]
        self.machine = facts["machine"]
        self.origins: dict[str, str] = {name: path for name, path in facts["origins"].items() if path}
        self.copies: dict[str, list[dict[str, Any]]] = {}
        for each in facts["distributions"]:
            self.copies.setdefault(each["name"], []).append(each)
        self.versions: dict[str, str] = {name: copies[0]["version"] for name, copies in self.copies.items()}

    @classmethod
    def of_versions(cls, versions: Mapping[str, str], python: str) -> "Environment":
        """As far as a log shows one. `python` may be empty."""
        listed = [{"name": name, "version": each, "requires": [], "python": ""} for name, each in versions.items()]
        facts = {"executable": "", "python": python, "system": "Linux", "machine": "", "origins": {}}
        return cls({**facts, "distributions": listed})

    def requirements(self, package: str, extra: str = "") -> dict[str, str]:
        """The ranges that the package's own metadata asks for, in this environment."""
        markers = {"python_version": ".".join(self.python.split(".")[:2]), "python_full_version": self.python}
        markers |= {"platform_system": self.system, "platform_machine": self.machine, "extra": extra}
        found = {}
        for text in self.copies[package][0]["requires"] if package in self.copies else ():
            with contextlib.suppress(InvalidRequirement):
                wanted = Requirement(text)
                if wanted.marker is None or wanted.marker.evaluate(markers):
                    found[str(canonicalize_name(wanted.name))] = str(wanted.specifier)
        return found

    def pip(self, verb: str, words: Iterable[str]) -> str:
        """A command for this very interpreter. uv's environments have no pip of their own."""
        if not self.executable:
            return shlex.join(["pip", verb, *words])
        if "pip" in self.origins:
            return shlex.join([self.executable, "-m", "pip", verb, *(["--yes"] if verb == "uninstall" else []), *words])
        return shlex.join(["uv", "pip", verb, "--python", self.executable, *words])
