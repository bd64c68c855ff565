"""Runs the cascade on a thread of its own, for one request after another."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from meshwright.errors import MeshwrightError, first_line
from meshwright.io.terminal import warn
from meshwright.models.imagen.drawing import Drawing
from meshwright.models.imagen.inference import Cascade, ImageOrder
from meshwright.serve.metrics import Metrics
from meshwright.serve.refusal import Refusal

_REPORT_INTERVAL_S = 0.25


class Glimpse(NamedTuple):
    """The images under way, at the size of the stage that is at work."""

    share_done: float
    images: np.ndarray
    partial_index: int | None  # If it is one of the partial images that the client asked for.


Update = Glimpse | list[Drawing] | Refusal  # The last two end a job.


class _Abandoned(Exception):
    pass


class Painting:
    """One request's work. `updates` is read on the event loop."""

    def __init__(self, cascade: Cascade, order: ImageOrder, num_partial_images: int, reports_progress: bool) -> None:
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self.is_over = False
        self._cascade = cascade
        self._order = order
        self._loop = asyncio.get_running_loop()
        self._num_partial_images = num_partial_images
        self._partial_images_sent = 0
        self._report_due = 0.0 if reports_progress else np.inf

    def end(self, outcome: list[Drawing] | Refusal) -> None:
        if not self.is_over:
            self.is_over = True
            self._send(outcome)

    def _send(self, update: Update) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self.updates.put_nowait, update)

    def _watch(self, share_done: float, so_far: Callable[[], np.ndarray]) -> None:
        if self.is_over:
            raise _Abandoned
        sent = self._partial_images_sent
        if sent < self._num_partial_images and share_done >= (sent + 1) / (self._num_partial_images + 1):
            self._partial_images_sent += 1
            self._send(Glimpse(share_done, so_far(), sent))
        if time.monotonic() >= self._report_due and self.updates.empty():  # A slow reader gets fewer.
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S
            self._send(Glimpse(share_done, so_far(), None))

    def paint(self) -> int:
        """Gives the number of images that it made."""
        if self.is_over:
            return 0
        try:
            drawings = self._cascade.drawings(self._order, self._watch)
        except _Abandoned:
            return 0
        except Exception as error:
            if not isinstance(error, MeshwrightError):
                warn(f"A request failed: {first_line(error)}")
            self.end(Refusal.of(error))
            return 0
        self.end(drawings)
        return len(drawings)


class Painter:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "painter")
        self._paintings: set[Painting] = set()
        self.metrics = Metrics()
        self._images = self.metrics.counter("images", "Images that have been generated.")
        self.metrics.gauge("open_requests", "Requests that are at work or waiting.", lambda: len(self._paintings))

    @contextlib.contextmanager
    def working_on(self, painting: Painting) -> Iterator[None]:
        """Leaving this early abandons it, after the step under way."""
        self._paintings.add(painting)
        waiting = self._thread.submit(lambda: self._images.inc(painting.paint()))
        try:
            yield
        finally:
            painting.is_over = True
            waiting.cancel()
            self._paintings.remove(painting)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._thread:
            yield

    def refuse_all(self, refusal: Refusal) -> None:
        for painting in list(self._paintings):
            painting.end(refusal)
