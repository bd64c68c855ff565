"""Reads the frames of a traceback, as Python, IPython, pytest and Rich print them."""

import re
from typing import NamedTuple

_FRAME = re.compile(
    r"""File ["“]([^"”\n]{1,300})["”], line (\d+)(?:, in ([\w<>]+))?"""  # Python
    r"|File \[?([^\s:]{1,300}):(\d+)(?:\]\(\S*\))?(?:, in ([\w<>]+))?"  # IPython 8
    r"|(Cell In ?\[\d+\]), line (\d+)()"
    # Older IPython, pytest and Rich. Colab's paths are pasted as links.
    r"|^\W{0,4}?\[?([^\s:\[]{1,300}\.py|<ipython-input-[\w-]+>)(?:\]\(\S*\))?(?::(\d+):?)? in ([\w<>]+)",
    re.MULTILINE,
)
_INSTALLED = re.compile(r"(?:site|dist)-packages/(.*)")
_CHECKED_OUT = re.compile(
    r"(?:^|/)((?:jax|flax|orbax|optax|chex|haiku|torch_xla)/(?:_src|linen|nnx|core|checkpoint)/.*)"
)
_PYTHONS_OWN = re.compile(r"/lib(?:64)?/python|^<frozen|\.pyx$", re.IGNORECASE)


class Frame(NamedTuple):
    path: str
    line: str
    function: str

    @property
    def module(self) -> str | None:
        """Of an installed package, without the `_src` that releases come and go with."""
        path = re.sub(r"\\+", "/", self.path)
        found = _INSTALLED.search(path) or _CHECKED_OUT.search(path)
        return found and re.sub(r"/_src\b|(/__init__)?\.\w+$", "", found[1]).replace("/", ".")

    @property
    def package(self) -> str | None:
        return self.module and self.module.partition(".")[0]

    @property
    def is_the_users(self) -> bool:
        return not self.module and not _PYTHONS_OWN.search(self.path.replace("\\", "/"))

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else self.path


def frames_in(text: str) -> list[Frame]:
    """Of the last traceback in this text, the outermost first."""
    last = text.rpartition("Traceback (most recent call last)")[2]
    return [Frame(*("".join(groups[part::3]) for part in range(3))) for groups in _FRAME.findall(last)]


def python_version(text: str) -> str:
    """That of the last path which shows one, or nothing."""
    found = re.findall(r"[/\\][Pp]ython(3)\.?(\d\d?)[/\\]", text)
    return ".".join(found[-1]) if found else ""
