"""Compares a package's releases: when each name came and went, and which JAX each release fits."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from index import Published
from packaging.requirements import Requirement
from source import Summary, module_name

_NOT_FOR_USERS = re.compile(
    r"\b(?:test\w*|\w+_test_util\w*|examples|benchmarks|scripts|tools|integration|deprecated)\b"
)
_OUTSIDE_THE_CORE = re.compile(rf"\b(?:experimental|contrib|pallas|interpreters)\b|{_NOT_FOR_USERS.pattern}")
_OF_KERNELS = re.compile(r"\.(?:mosaic|ops\.[gt]pu)\.\w+\.")  # Thousands of names that few programs import.
Span = tuple[str, str]  # The first and last release. Either is empty if it is that of the whole history.


@dataclass(frozen=True, eq=False)
class Release:
    published: Published
    files: Mapping[str, Summary]
    requirements: Sequence[Requirement]

    @functools.cached_property
    def modules(self) -> dict[str, Summary]:
        folders = {module_name(path.rpartition("/")[0]): Summary() for path in self.files}
        return folders | {module_name(path): each for path, each in self.files.items()}

    def exported(self, module: str, depth: int = 3) -> set[str]:
        own = self.modules.get(module, Summary())
        starred = [each for each in own.starred if depth and each in self.modules]
        return own.defined.union(*(self.exported(each, depth - 1) | self.modules[each].imported for each in starred))

    @functools.cached_property
    def public_names(self) -> set[str]:
        public = [module for module in self.modules if "._" not in module and is_for_users(module)]
        names = (f"{module}.{name}" for module in public for name in self.exported(module) if name[0] != "_")
        return {name for name in (*public, *names) if not _OF_KERNELS.search(name)}

    @property
    def core(self) -> list[Summary]:
        return [each for path, each in self.files.items() if not _OUTSIDE_THE_CORE.search(path)]

    def has(self, name: str) -> bool:
        if name in self.modules:
            return True
        parent, _, last = name.rpartition(".")
        if parent not in self.modules or parent == "jax.config":  # A module once, and now an object.
            is_module_itself = name == "jax.config.config"
            return parent in self.modules if is_module_itself else bool(parent) and self.has(parent)
        return last.startswith("__") or last in self.exported(parent) or last in self.modules[parent].imported

    @functools.cached_property
    def members(self) -> dict[str, set[str]]:
        """Functions or classes of one name count as one, as an error does not tell them apart."""
        merged = defaultdict(set)
        for each in self.core:
            for owner, names in each.members.items():
                merged[owner] |= names
        return merged

    @property
    def uses_of_jax(self) -> set[str]:
        return {name for each in self.core for name in each.uses if name.startswith("jax.") and "*" not in name}


def is_for_users(module: str) -> bool:
    return not _NOT_FOR_USERS.search(module)


def _span(having: Sequence[Release], releases: Sequence[Release]) -> Span:
    first = "" if having[0] is releases[0] else str(having[0].published.version)
    last = "" if having[-1] is releases[-1] else str(having[-1].published.version)
    return first, last


def _spans_of(name: str, releases: Sequence[Release]) -> list[Span]:
    """Several, if it went and came back."""
    parent = name.rpartition(".")[0]
    runs = itertools.groupby(releases, lambda each: (name in each.modules or parent in each.modules) and each.has(name))
    return [_span(list(run), releases) for is_there, run in runs if is_there]


def changed_names(releases: Sequence[Release], private_modules: set[str]) -> Iterator[tuple[str, str, str]]:
    """The public ones, and those of these modules. One that came and went with its module is left to that row."""
    names = set().union(*(each.public_names for each in releases))
    for release in releases:
        for module in private_modules & release.modules.keys():
            names |= {module, *(f"{module}.{name}" for name in release.exported(module) if name[0] != "_")}
    spans = {name: _spans_of(name, releases) for name in names}
    for name in sorted(names):
        if spans[name] != spans.get(name.rpartition(".")[0]):
            yield from ((name, *span) for span in spans[name] if any(span))


def changed_members(releases: Sequence[Release]) -> Iterator[tuple[str, str, str]]:
    """Keywords and attributes that came or went while their public function or class was there."""
    names = set().union(*(each.public_names for each in releases))
    public = {name.rpartition(".")[2] for name in names if not _OUTSIDE_THE_CORE.search(name)}
    owners = set().union(*(each.members for each in releases))
    for owner in sorted(each for each in owners if re.split(r"[.(]", each)[0] in public):
        owning = [each for each in releases if owner in each.members]
        for name in sorted(set().union(*(each.members[owner] for each in owning))):
            having = [each for each in owning if {name, "**"} & each.members[owner]]
            if name[0] not in "_*" and any(span := _span(having, owning)):
                yield (f"{owner}{name}=)" if owner.endswith("(") else f"{owner}{name}"), *span


def fitting_jax(release: Release, jaxes: Sequence[Release]) -> Span:
    """The JAX releases around its own date that it accepts, and that have every name which it uses of JAX."""
    accepted = [each.specifier for each in release.requirements if each.name == "jax"]
    allowed = [jax for jax in jaxes if all(jax.published.version in each for each in accepted)] or jaxes
    home = max(sum(jax.published.date <= release.published.date for jax in allowed) - 1, 0)
    needed = [name for name in release.uses_of_jax if allowed[home].has(name)]  # The rest is dead code.
    first = last = home
    while first > 0 and all(map(allowed[first - 1].has, needed)):
        first -= 1
    while last < len(allowed) - 1 and all(map(allowed[last + 1].has, needed)):
        last += 1
    return _span([allowed[first], allowed[last]], jaxes)
