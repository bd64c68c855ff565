"""What people see while Meshwright works. It all goes to standard error, through the `meshwright` logger."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from meshwright.io.notebook import notebook_bar

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
MAX_LISTED = 5
_PLAIN_INTERVAL_S = 10
_PATIENCE_S = 2  # Work that is done sooner needs no word.
_stages: list[object] = []


def printable(text: str) -> str:
    """Spells out control characters, so that data and samples cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if console.is_jupyter:  # There Rich makes a block of each line, and standard error is shown in red.
            print(printable(record.getMessage()), flush=True)
            return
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


def _draws_bars() -> bool:
    return console.is_terminal and not console.is_jupyter and log.isEnabledFor(logging.INFO)


def _is_notebook() -> bool:
    return console.is_jupyter and log.isEnabledFor(logging.INFO)


def _bar(lasting: bool) -> Progress:
    label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    return Progress(BarColumn(None), label, console=console, transient=not lasting, refresh_per_second=2)


@contextlib.contextmanager
def _innermost() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether no stage that began later is still going on."""
    stage = object()
    _stages.append(stage)
    try:
        yield lambda: _stages[-1:] == [stage]
    finally:
        _stages.remove(stage)


@contextlib.contextmanager
def progress(
    topic: str, total: float, *, announce: bool = False, quiet: bool = False
) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(done, text)`, which moves a bar on a terminal, and elsewhere prints a line now and then.

    With `announce`, the first and last of those lines are always printed. With `quiet`, nothing is.
    """
    if quiet:
        yield lambda done, text: None
        return
    due = time.monotonic() + (0 if announce else _PATIENCE_S)

    def update(done: float, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due or (announce and done >= total):
            due = time.monotonic() + _PLAIN_INTERVAL_S
            say(topic, text)

    with _innermost():
        if _is_notebook():
            with notebook_bar(total, lasting=announce, delay_s=0 if announce else _PATIENCE_S) as show:
                yield lambda done, text: show(done, f"{topic} {text}")
            return
        if not _draws_bars():
            yield update
            return
        with _bar(lasting=announce) as bar:
            task = bar.add_task(topic, total=total)
            yield lambda done, text: bar.update(task, completed=done, description=text)


@contextlib.contextmanager
def working(topic: str, text: str) -> Iterator[None]:
    """For work of unknown length. If it lasts, a terminal shows a moving bar, and elsewhere a line is printed."""
    start = time.monotonic()
    done = threading.Event()
    with contextlib.ExitStack() as stack:
        is_innermost = stack.enter_context(_innermost())
        bar = stack.enter_context(_bar(lasting=False)) if _draws_bars() else None
        task = bar.add_task(topic, total=None, visible=False) if bar else TaskID(0)
        show = stack.enter_context(notebook_bar(None, lasting=False, delay_s=0)) if _is_notebook() else None

        def watch() -> None:
            pause_s: float = _PATIENCE_S
            while not done.wait(pause_s):
                status = f"{text} ({duration(time.monotonic() - start)})"
                if bar:
                    bar.update(task, description=f"{topic} {status}", visible=is_innermost())
                elif show and is_innermost():
                    show(0, f"{topic} {status}")
                elif is_innermost():
                    say(topic, status)
                pause_s = 0.5 if bar or show else _PLAIN_INTERVAL_S

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(done.set)
        yield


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
