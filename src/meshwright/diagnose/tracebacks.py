"""Finds the exceptions and fatal checks in a log, and the frames above them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from meshwright.diagnose.log_lines import Line, LogBlock

_ENDING = re.compile(rb"E(?:rror|xception)(?::|$)|Check failed", re.MULTILINE)
_FATAL = re.compile(r"(?:\bF\d{4} .{0,60}?|: F )(\S+:\d+\] Check failed.*)")  # Compiled code's last words.
_EXCEPTION = re.compile(
    r"""(?:^|[\s\]):"])((?:\w+\.){0,12}(?:[A-Z]\w{1,60}Error|(?:[A-Z]\w{0,60})?Exception)(?:: .*|$))"""
)
_FRAME = re.compile(
    r'File "([^"\n]{1,300})", line (\d+)'  # Python
    r"|File ([^\s:]{1,300}):(\d+)"  # IPython 8
    r"|(Cell In ?\[\d+\]), line (\d+)"
    r"|^\W{0,4}([^\s:]{1,300}\.py|<ipython-input-[\w-]+>)(?::(\d+):?)? in ",  # Older IPython, pytest and Rich
    re.MULTILINE,
)
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]+(\w+)")
_NOT_THE_USERS = re.compile(r"-packages[/\\]|[/\\]lib(?:64)?[/\\]python|^<frozen|\.pyx$")
# These only pass on that something else failed.
_WRAPPER = re.compile(
    r"[\w.]*(ChildFailed|CalledProcess|ProcessExited|ProcessRaised|Signal|RayActor|ActorDied|RayTask|BrokenPipe|EOF)"
    r"|Exception: process \d"
)
_FROM_THE_RUNTIME = re.compile(
    r"XlaRuntime|JaxRuntime|Dist\w+Error|errors_impl|Check failed|\b(?:[A-Z_]{8,}:|(?i:cuda|gpu|tpu|xla|nccl|backend))"
)


class Frame(NamedTuple):
    path: str
    line: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else self.path


class Raised(NamedTuple):
    line: Line
    message: str

    @property
    def is_wrapper(self) -> bool:
        return bool(_WRAPPER.match(self.message))

    @property
    def is_from_the_runtime(self) -> bool:
        """As opposed to an ordinary mistake in Python."""
        return bool(_FROM_THE_RUNTIME.search(self.message))


def exceptions_in(block: LogBlock, seen: set[str]) -> Iterator[Raised]:
    """Those whose message, apart from its numbers, is not yet in `seen`."""
    place = block.start
    tried = set()
    while ending := _ENDING.search(block.data, place):
        start, place = block.span_at(ending.start())
        place = max(place, ending.end())
        shape = block.data[start:place].translate(None, b"0123456789")
        if shape in tried:
            continue
        tried.add(shape)
        text = block.text(start, place)
        if (match := _FATAL.search(text) or _EXCEPTION.search(text)) and (
            key := re.sub(r"\d+", "", match[1])
        ) not in seen:
            line = block.line(start, place)
            stands_alone = match.re is _FATAL or not text[: match.start(1)].strip("E ")
            if not line.is_source and (stands_alone or frames(line)) and "Exception ignored" not in line.before[-1500:]:
                seen.add(key)
                yield Raised(line, match[1].strip())


def frames(line: Line) -> list[Frame]:
    """Of the traceback that ends in this line, the outermost first."""
    text = line.before.rpartition("Traceback (most recent call last)")[2]
    found = ([part for part in match if part] for match in _FRAME.findall(text))
    return [Frame(parts[0], "".join(parts[1:])) for parts in found]


def own_frame(line: Line) -> Frame | None:
    return next((frame for frame in reversed(frames(line)) if not _NOT_THE_USERS.search(frame.path)), None)


def python_version(line: Line) -> str | None:
    found = re.findall(r"[/\\][Pp]ython(3)\.?(\d\d?)[/\\]", line.before + line.text)
    return ".".join(found[-1]) if found else None


def calling_package(line: Line) -> str | None:
    """The installed package in the innermost frame outside JAX. None if that frame is the user's."""
    for frame in reversed(frames(line)):
        package = _INSTALLED.search(frame.path)
        if (package and package[1] not in ("jax", "jaxlib")) or not _NOT_THE_USERS.search(frame.path):
            return package and package[1]
    return None
