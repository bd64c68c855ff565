"""Ends a process that waits for ever in a collective, which no exception can interrupt."""

import contextlib
import faulthandler
import os
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def watchdog(limit_s: float | None) -> Iterator[Callable[[], None]]:
    """Yields the function to call on every sign of progress."""
    progress = threading.Event()
    finished = threading.Event()

    def watch() -> None:
        while progress.wait(limit_s) and not finished.is_set():
            progress.clear()
        if not finished.is_set():
            os.write(
                2, f"Error: This host has made no progress for {limit_s:g} seconds. Its threads are at:\n".encode()
            )
            faulthandler.dump_traceback(2)
            os.write(2, b"Fix: Find the host whose stack differs. If a step takes this long, raise --hang-timeout.\n")
            os._exit(1)

    if limit_s:
        threading.Thread(target=watch, name="meshwright-watchdog", daemon=True).start()
    try:
        yield progress.set
    finally:
        finished.set()
        progress.set()
