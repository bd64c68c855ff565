"""JAX's history, from its release tags: what each release needs, and which releases have each name.

In `facts/jax_names.csv`, an empty `first` or `last` lies outside the releases in `facts/jax_releases.csv`.
"""

import csv
import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path

from meshwright.diagnose.catalogue import Finding, causes

FACTS = Path(__file__).with_name("facts")
_DISTRIBUTIONS = {"haiku": "dm-haiku", "orbax": "orbax-checkpoint", "tensorflow_probability": "tensorflow-probability"}


@functools.cache
def table(name: str) -> dict[str, dict[str, str]]:
    """Rows by their first cell."""
    with (FACTS / f"{name}.csv").open(encoding="utf-8") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def newest_jax(python: str) -> str | None:
    """None if that Python runs the newest release on record, or none at all."""
    releases = table("jax_releases")
    fitting = [version for version, row in releases.items() if _numbers(python) >= _numbers(row["python"])]
    return fitting[-1] if 0 < len(fitting) < len(releases) else None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def about_name(finding: Finding, values: Mapping[str, str], package: str | None, python: str | None) -> Finding:
    """Says which releases have the name. If this JAX cannot be past them, the cause is the opposite."""
    names = table("jax_names")
    full = ".".join(filter(None, (values["module"], values.get("name"))))
    parents = [full.rsplit(".", depth)[0] for depth in range(full.count("."))]
    row = next((names[each] for each in parents if each in names and (each == full or names[each]["last"])), None)
    use = f"{package or 'The code'} uses {full}"
    ceiling = python and newest_jax(python)
    upgrade = [f"pip install --upgrade {_DISTRIBUTIONS.get(package, package)}."] if package else []
    if row is None:
        return dataclasses.replace(finding, cause=f"{use}. {finding.cause}", fix=" ".join([*upgrade, finding.fix]))
    last = row["last"]
    said_to_be_gone = re.search("removed|deprecated", " ".join(finding.evidence))
    if not said_to_be_gone and (not last or (ceiling and _numbers(ceiling) <= _numbers(last))):
        newer = causes()["jax-too-old"].finding(evidence=finding.evidence)
        since = f", which came with JAX {row['first']}" if row["first"] else ""
        return dataclasses.replace(newer, cause=f"{use}{since}. {newer.cause}")
    if not last:
        return dataclasses.replace(finding, cause=f"{use}. {finding.cause}")
    fixes = [*upgrade, *([f"Its replacement is {row['replacement']}."] if row["replacement"] else [])] or [finding.fix]
    fix = " ".join([*fixes, f'To go back instead: pip install "jax<={last}" "jaxlib<={last}"'])
    return dataclasses.replace(finding, cause=f"{use}, which JAX had up to {last}. {finding.cause}", fix=fix)
