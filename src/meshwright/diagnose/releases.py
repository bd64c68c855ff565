"""The history of JAX and its libraries: when each release came out, what it fits, and which releases have a name.

In the tables, an empty `first` or `last` lies outside the releases on record.
"""

import csv
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FACTS = Path(__file__).with_name("facts")
LIBRARIES = ("flax", "orbax-checkpoint", "optax", "chex", "dm-haiku")
NUMERIC = ("numpy", "scipy", "ml-dtypes")
_DISTRIBUTIONS = {"haiku": "dm-haiku", "orbax": "orbax-checkpoint", "absl": "absl-py", "tree": "dm-tree"}
# The first release with a wheel for each Python.
_OLDEST = {
    "jax": {"3.10": "0.2.25", "3.11": "0.3.24", "3.12": "0.4.17", "3.13": "0.4.34", "3.14": "0.7.1"},
    "numpy": {"3.10": "1.21", "3.11": "1.23", "3.12": "1.26", "3.13": "2.1", "3.14": "2.3"},
    "scipy": {"3.10": "1.7", "3.11": "1.9", "3.12": "1.11", "3.13": "1.14", "3.14": "1.16"},
}


def numbers(version: str) -> list[int]:
    """Sorts as releases do."""
    return [int(part) for part in re.findall(r"\d{1,9}", version.partition("+")[0])]


def distribution(module: str) -> str:
    root = module.partition(".")[0]
    return _DISTRIBUTIONS.get(root, root.replace("_", "-"))


@dataclass(frozen=True)
class ReleaseRange:
    """From the first to the last, with the patches of a last release that is written without its patch number."""

    first: str = ""
    last: str = ""

    def starts_after(self, version: str) -> bool:
        return bool(self.first) and numbers(version) < numbers(self.first)

    def ends_before(self, version: str) -> bool:
        return bool(self.last) and numbers(version)[: len(numbers(self.last))] > numbers(self.last)

    def __contains__(self, version: str) -> bool:
        return not self.starts_after(version) and not self.ends_before(version)

    def specifier(self) -> str:
        last = numbers(self.last)
        upper = f"<{last[0]}.{last[1] + 1}" if len(last) == 2 else f"<={self.last}"
        return ",".join([f">={self.first}"] * bool(self.first) + [upper] * bool(self.last))

    def __str__(self) -> str:
        if self.first and self.last:
            return self.first if self.first == self.last else f"{self.first} to {self.last}"
        return f"{self.first} and later" if self.first else f"up to {self.last}"


@dataclass(frozen=True)
class PackageRelease:
    version: str
    date: str
    python: str  # The oldest that it runs on.
    jax: ReleaseRange  # Those that it accepts, and that have every name which it uses.


@dataclass(frozen=True)
class DatedName:
    """A module's name in full, `Class.attribute`, or `function(keyword=)`."""

    package: str
    name: str
    releases: ReleaseRange

    @property
    def replacement(self) -> str | None:
        return table("replacements").get(self.name, {}).get("replacement")


def _rows(name: str, part: str = "") -> Iterator[dict[str, str]]:
    """Only those with that text in them, as parsing all would take longer than the rest of `explain`."""
    header, *lines = (FACTS / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    return csv.DictReader([header, *(line for line in lines if part in line)])


@functools.cache
def table(name: str) -> dict[str, dict[str, str]]:
    """Rows by their first cell."""
    return {next(iter(row.values())): row for row in _rows(name)}


@functools.cache
def releases(package: str) -> dict[str, PackageRelease]:
    """By version, the oldest first."""
    return {
        row["version"]: PackageRelease(
            row["version"], row["date"], row["python"], ReleaseRange(row["first_jax"], row["last_jax"])
        )
        for row in _rows("releases")
        if row["package"] == package
    }


def dated_names(part: str) -> list[DatedName]:
    """Those with this in them. A name has several rows if it went and came back, or if two packages have it."""
    rows = (*_rows("names", part), *_rows("numeric_names", part))
    return [DatedName(row["package"], row["name"], ReleaseRange(row["first"], row["last"])) for row in rows]


def oldest_for_python(package: str, python: str) -> str:
    return _OLDEST.get(package, {}).get(".".join(python.split(".")[:2]), "")


def jax_for_python(python: str) -> ReleaseRange:
    return ReleaseRange(oldest_for_python("jax", python), newest_jax(python) or "")


def newest_jax(python: str) -> str | None:
    """None if that Python runs the newest release on record, or none at all."""
    rows = table("jax_releases")
    fitting = [version for version, row in rows.items() if numbers(python) >= numbers(row["python"])]
    return fitting[-1] if 0 < len(fitting) < len(rows) else None
