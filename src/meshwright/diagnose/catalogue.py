"""The known causes of failure. Each is a file in `causes/`, whose name is its stable id."""

import dataclasses
import functools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from meshwright.io.terminal import memory_size

# In the order of how much each says. root: names the cause. broad: a failure with several causes. sign: what a
# failure looks like from outside. echo: what other processes see of one. warning: the program may have gone on.
# harmless: it looks like an error, and is none.
Level = Literal["root", "broad", "sign", "echo", "warning", "harmless"]
Confidence = Literal["confident", "likely"]
AREAS = {
    "install": "Packages and versions",
    "gpu": "GPUs",
    "tpu": "TPUs",
    "memory": "Memory",
    "hosts": "Several hosts",
    "program": "Tracing and transformations",
    "sharding": "Meshes and sharding",
    "libraries": "Flax, Haiku, Optax and chex",
    "files": "Checkpoints, data and storage",
    "others": "TensorFlow, other projects and crashes",
    "python": "Plain Python errors",
}


@dataclass(frozen=True)
class Finding:
    id: str
    title: str
    cause: str
    fix: str
    evidence: list[str] = field(default_factory=list)
    sources: Sequence[str] = ()
    confidence: Confidence = "confident"
    command: str | None = None  # It installs versions that go together.


@dataclass(frozen=True)
class Cause:
    """`match`, `details`, `needs` and `cancelled_by` are templates, which `templates.py` describes."""

    id: str
    title: str
    area: str
    cause: str
    fix: str
    sources: Sequence[str]
    match: Sequence[str] = ()  # Any one line. A cause without these is given only by a rule in `families.toml`.
    level: Level = "root"
    details: Sequence[str] = ()  # Other lines with values to read.
    specifics: Sequence[str] = ()  # Sentences. The first of each set of values that was read is shown.
    needs: Sequence[str] = ()  # One of these must be somewhere in the log too,
    cancelled_by: Sequence[str] = ()  # and none of these.
    unless: Sequence[str] = ()  # Text that must not be in the matching line.
    yields_to: Sequence[str] = ()  # Causes that come first if they were found too.
    also_logged: bool = False  # It counts in a line of information or warning too.
    about: str = ""  # The package that the value `module` must lie in.
    fix_in_meshwright: str = ""
    last_release: Mapping[str, str] = field(default_factory=dict)  # Of the one package that changed under the code.
    without_jax: Mapping[str, str] = field(default_factory=dict)  # A title, cause or fix for torch and TensorFlow.

    def for_framework(self, framework: str | None) -> "Cause":
        return self if framework in (None, "jax") else dataclasses.replace(self, **self.without_jax)  # type: ignore[arg-type]

    def finding(self, values: Mapping[str, str] | None = None, evidence: Sequence[str] = ()) -> Finding:
        shown = {name: _readable(name, value) for name, value in (values or {}).items()}
        said: dict[str, str] = {}
        for sentence in self.specifics:
            if (names := re.findall(r"\{(\w+)\}", sentence)) and shown.keys() >= set(names):
                said.setdefault(names[0].removesuffix("_bytes"), sentence.format_map(shown).rstrip(".") + ".")
        return Finding(self.id, self.title, " ".join([*said.values(), self.cause]), self.fix, [*evidence], self.sources)


def _readable(name: str, value: str) -> str:
    is_count = name.endswith("_bytes") and re.fullmatch(r"[0-9]{1,30}", value)
    return f"{memory_size(int(value))} ({value} bytes)" if is_count else value


def flowed(value: Any) -> Any:
    """A table of a TOML file, with each of its texts on one line."""
    if isinstance(value, dict):
        return {key: flowed(each) for key, each in value.items()}
    return " ".join(value.split()) if isinstance(value, str) else value


@functools.cache
def causes() -> dict[str, Cause]:
    paths = sorted(Path(__file__).with_name("causes").glob("*.toml"))
    return {path.stem: Cause(path.stem, **flowed(tomllib.loads(path.read_text(encoding="utf-8")))) for path in paths}
