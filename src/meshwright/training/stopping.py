"""Requests to stop or to save, which on several hosts take effect on all at the same step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from meshwright.parallel import hosts


class Ballot:
    """Counts each step's votes one step later, so that the devices never wait for it."""

    def __init__(self) -> None:
        self._last: jax.Array | None = None

    def any(self, *wishes: bool) -> list[bool]:
        if hosts.count() == 1:
            return list(wishes)
        earlier, self._last = self._last, hosts.collect(np.array(wishes, np.int32))
        return [False] * len(wishes) if earlier is None else jax.device_get(earlier).any(0).tolist()


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks for a checkpoint and a clean stop; a second acts as usual."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def request(*_: Any) -> None:
        requested.set()
        restore()
        # Not through the console, which this handler may have interrupted.
        os.write(2, b"\nSaving a checkpoint, then stopping. Ask again to stop at once.\n")

    for number in previous:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()
