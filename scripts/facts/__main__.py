"""Rewrites the tables of `meshwright explain` from the releases on PyPI: python3.12 scripts/facts FOLDER

FOLDER keeps the downloads, about 300 MB. Use the newest Python, which can parse every release.
"""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from history import Release, changed_members, changed_names, fitting_jax, is_for_users
from index import contents, published
from source import module_name, summary

FACTS = Path(__file__).parents[2] / "src/meshwright/diagnose/facts"
SINCE = "2020-09-23"  # JAX 0.2.0.
ROOTS = {
    "jax": "jax",
    "flax": "flax",
    "orbax-checkpoint": "orbax",
    "optax": "optax",
    "chex": "chex",
    "dm-haiku": "haiku",
}
DATED_ONLY = ("numpy", "scipy")
_FRAGMENT_WORDS = range(4, 7)
_PYTHONS_OWN = re.compile(r"has no attribute|unsupported operand|unexpected keyword|missing \d required|No such file")


def read(package: str, folder: Path) -> list[Release]:
    releases = []
    for each in published(package, SINCE):
        sources, requirements = contents(each, ROOTS[package], folder)
        if sources:
            releases.append(Release(each, {path: summary(path, text) for path, text in sources.items()}, requirements))
    return releases


def write(name: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    with (FACTS / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])


def release_rows(histories: dict[str, list[Release]]) -> Iterator[tuple[object, ...]]:
    for package, releases in histories.items():
        for release in releases:
            each = release.published
            python = re.search(r">=\s*(3\.\d+)", each.python)
            fitting = ("", "") if package == "jax" else fitting_jax(release, histories["jax"])
            yield package, each.version, each.date, python[1] if python else "", *fitting
    for package in DATED_ONLY:
        yield from ((package, each.version, each.date, "", "", "") for each in published(package, SINCE))


def wordings(histories: dict[str, list[Release]]) -> dict[str, list[str]]:
    """For each module, six fixed words of each message that it raises, or else four or five that open it."""
    raised_in = {}
    for release in (each for releases in histories.values() for each in releases):
        for path, file in release.files.items():
            module = module_name(path).replace("._src", "")
            for _, message in file.raises if is_for_users(module) else ():
                parts = [re.findall("[a-z]+", part.lower()) for part in message.split("\0")]
                words = next((each for each in parts if len(each) >= _FRAGMENT_WORDS[-1]), parts[0])
                if len(words) >= _FRAGMENT_WORDS[0] and not _PYTHONS_OWN.search(message):
                    raised_in[" ".join(words[: _FRAGMENT_WORDS[-1]])] = module  # The newest release's stays.
    by_module: dict[str, list[str]] = {module: [] for module in sorted(set(raised_in.values()))}
    for fragment, module in sorted(raised_in.items()):
        by_module[module].append(fragment)
    return by_module


def write_all(histories: dict[str, list[Release]]) -> None:
    write("releases.csv", "package,version,date,python,first_jax,last_jax", release_rows(histories))
    used = {name for releases in histories.values() for each in releases for name in each.uses_of_jax}
    reached_into = {part for name in used if "._src." in name for part in (name, name.rpartition(".")[0])}
    reached_into |= {"jax._src.config", "jax._src.lib"}  # Libraries read these too, under conditions.
    names = (
        (package, *row)
        for package, releases in histories.items()
        for row in (*changed_names(releases, reached_into), *changed_members(releases))
    )
    write("names.csv", "package,name,first,last", names)
    (FACTS / "wordings.json").write_text(json.dumps(wordings(histories), indent=0) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_all({package: read(package, Path(sys.argv[1])) for package in ROOTS})
