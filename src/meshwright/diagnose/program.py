"""What a log shows of the program that failed: its framework, its project and its versions."""

import functools
import re
import tomllib
from dataclasses import dataclass
from typing import Literal

from meshwright.diagnose.catalogue import flowed
from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.failures import Failure
from meshwright.diagnose.package_checks import WATCHED
from meshwright.diagnose.releases import FACTS, distribution
from meshwright.diagnose.tracebacks import python_version

Framework = Literal["jax", "torch", "tensorflow"]
# XLA's own files once lay under tensorflow/, so that word alone says nothing.
_SIGNS: dict[Framework, re.Pattern[str]] = {
    "jax": re.compile(
        r"\b(?:jax|jaxlib|flax|haiku|optax|orbax|XlaRuntimeError|JaxRuntimeError)\b|org_tensorflow", re.I
    ),
    "torch": re.compile(r"torch|\bxmp?\.\w|Exception in device=|\bXRT|xrt_|compiler/xla/xla_client/|\bc10::"),
    "tensorflow": re.compile(
        r"tensorflow(?:_core)?[/.\\]python|errors_impl|\btf\.\w|\[Op:|\[\[\{*node |:tensorflow:|local_xla/"
    ),
}
_NAMES = "|".join(sorted((name.replace("-", "[-_]") for name in (*WATCHED, "haiku")), key=len, reverse=True))
# As pip lists and installs them, as bug reports give them, and in the names of folders.
_VERSION = re.compile(
    rf"(\b[a-z]{{2,12}} )?(?<![\w.])({_NAMES})(?:\.__version__| version)?(:? +|==|-|=| is version )"
    r"(\d{1,4}\.\d{1,4}\.\d{1,4}(?:\.\d{1,4})?)(?!\d| requires| depends| or | and (?:later|newer|above))",
    re.IGNORECASE,
)
# After these, a version is one that a message speaks of, and not the installed one.
_SPOKEN_OF = re.compile(r"(?i)(?:in|since|of|until|before|after|to|least|needs|require\w+|collecting|uninstall\w+) ")
_PYTHON = re.compile(r"\bpython(?: version)?:? +(3\.\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Project:
    """A program whose job Meshwright does."""

    name: str
    signs: str  # A regular expression.
    instead: str
    held_to: str = ""  # If it cannot leave its JAX, the fix that stands for any upgrade.
    command: str = ""


@dataclass(frozen=True)
class FailedProgram:
    environment: Environment
    framework: Framework | None
    project: Project | None


@functools.cache
def _projects() -> list[Project]:
    listed = tomllib.loads((FACTS / "projects.toml").read_text(encoding="utf-8"))["project"]
    return [Project(**flowed(each)) for each in listed]


def _framework(failure: Failure | None, text: str) -> Framework | None:
    """By the error itself, then by its frames from the deepest, then by the text around it."""
    places = [failure.whole_text, *(each.module or "" for each in reversed(failure.frames))] if failure else []
    for place in (*places, text):
        counts = {name: len(signs.findall(place)) for name, signs in _SIGNS.items()}
        if any(counts.values()):
            return max(counts, key=lambda name: counts[name])
    return None


def _environment_in(text: str) -> Environment:
    found = (each for each in _VERSION.findall(text) if not _SPOKEN_OF.fullmatch(each[0]))
    in_order = sorted(found, key=lambda each: each[2] != "==")  # A pin may be only what was asked for. The last wins.
    versions = {distribution(name.lower()): version for _, name, _, version in in_order}
    return Environment.of_versions(versions, python_version(text) or "".join(_PYTHON.findall(text)[:1]))


def failed_program(failure: Failure | None, around: str, head: str, examined: Environment | None) -> FailedProgram:
    """`around` is the text near the error, and `head` the start of the log."""
    project = next((each for each in _projects() if re.search(each.signs, around)), None)
    return FailedProgram(examined or _environment_in(f"{head}\n{around}"), _framework(failure, around), project)
