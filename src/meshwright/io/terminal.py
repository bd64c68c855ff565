"""What people see while Meshwright works. It all goes to standard error, through the `meshwright` logger."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
MAX_LISTED = 5
_PLAIN_INTERVAL_S = 10
_PATIENCE_S = 2  # Work that is done sooner needs no word.


def printable(text: str) -> str:
    """Spells out control characters, so that data and samples cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(printable(record.getMessage()), style="yellow" if record.levelno > logging.INFO else None)


log = logging.getLogger("meshwright")
log.addHandler(_Handler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def say(topic: str, text: str) -> None:
    log.info(f"{topic:<11}{text}")


def warn(text: str) -> None:
    log.warning(f"{'Note':<11}{text}")


@contextlib.contextmanager
def progress(topic: str, total: float | None, *, announce: bool = False) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(done, text)`, which moves a bar on a terminal, and elsewhere prints a line now and then.

    With `announce`, the first and last of those lines are always printed.
    """
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        with Progress(BarColumn(None), label, console=console, transient=not announce, refresh_per_second=2) as bar:
            task = bar.add_task(topic, total=total)
            yield lambda done, text: bar.update(task, completed=done, description=text)
        return
    due = time.monotonic() + (0 if announce or total is None else _PATIENCE_S)

    def update(done: float, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due or (announce and total is not None and done >= total):
            due = time.monotonic() + _PLAIN_INTERVAL_S
            say(topic, text)

    yield update


@contextlib.contextmanager
def working(topic: str, text: str) -> Iterator[None]:
    """For work of unknown length. If it lasts, a terminal shows a moving bar, and elsewhere a line is printed."""
    done = threading.Event()
    start = time.monotonic()

    def show() -> None:
        if done.wait(_PATIENCE_S):
            return
        with progress(topic, None) as update:
            while not done.is_set():
                update(0, f"{text} ({duration(time.monotonic() - start)})")
                done.wait(0.5)

    watcher = threading.Thread(target=show, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], total: int | None = None) -> str:
    """The first few names, and how many of the `total` are left."""
    shown = names[:MAX_LISTED]
    rest = (len(names) if total is None else total) - len(shown)
    return "; ".join([*shown, f"and {rest:,} more"] if rest else shown)


def abbreviated(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def per_second(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def memory_size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB" if num_bytes >= 2**30 else f"{-(-num_bytes // 2**20):.0f} MiB"
