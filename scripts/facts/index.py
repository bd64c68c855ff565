"""The releases of a package on PyPI, and the Python source in them. Nothing is installed or run."""

import email.parser
import json
import tarfile
import urllib.request
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version


@dataclass(frozen=True)
class Published:
    package: str
    version: Version
    date: str
    python: str  # The specifier of the Pythons that it accepts.
    url: str


def _download(url: str) -> bytes:
    request = urllib.request.Request(url, headers={"Accept": "application/vnd.pypi.simple.v1+json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return response.read()


def published(package: str, since: str) -> list[Published]:
    """Final releases, the oldest first. Each is its wheel if it has one."""
    found: dict[Version, Published] = {}
    files = json.loads(_download(f"https://pypi.org/simple/{package}/"))["files"]
    for file in sorted(files, key=lambda file: file["filename"].endswith(".whl")):
        name = file["filename"]
        if file["yanked"] or file["upload-time"] < since or not name.endswith((".whl", ".tar.gz")):
            continue
        version = (parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename)(name)[1]
        if not version.is_prerelease:
            python = file.get("requires-python") or ""
            found[version] = Published(package, version, file["upload-time"][:10], python, file["url"])
    return [found[version] for version in sorted(found)]


def _files(release: Published, folder: Path) -> Iterator[tuple[str, bytes]]:
    path = folder / release.url.rpartition("/")[2]
    if not path.exists():
        path.write_bytes(_download(release.url))
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            yield from ((name, wheel.read(name)) for name in wheel.namelist())
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if file := member.isfile() and archive.extractfile(member):
                yield member.name.partition("/")[2], file.read()


def contents(release: Published, root: str, folder: Path) -> tuple[dict[str, bytes], list[Requirement]]:
    """The source files under `root` by path, without tests, and what the release always requires."""
    sources = {}
    requirements = []
    for name, data in _files(release, folder):
        if name.endswith(".dist-info/METADATA"):
            listed = email.parser.BytesParser().parsebytes(data).get_all("Requires-Dist", [])
            requirements = [Requirement(each) for each in listed if "extra" not in each]
        elif name.startswith(f"{root}/") and name.endswith(".py") and not name.endswith("_test.py"):
            sources[name] = data
    return sources, requirements
