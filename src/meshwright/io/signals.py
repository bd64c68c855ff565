"""Ctrl-C and SIGTERM, for the parts of the program that want to end in good order."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[], None], once: bool = False) -> Iterator[None]:
    """With `once`, a second signal acts as usual. Python gives signals to its main thread alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

    def restore() -> None:
        for number, usual in previous.items():
            signal.signal(number, usual or signal.SIG_DFL)

    def handle(*_: Any) -> None:
        if once:
            restore()
        handler()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
