"""Runs the model on a thread of its own, over whatever inputs are waiting, from whichever requests."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from meshwright.errors import first_line
from meshwright.io.terminal import warn
from meshwright.models.media.encoder import Decoded, MediaEncoder
from meshwright.serve.metrics import Metrics
from meshwright.serve.refusal import Refusal

_Job = tuple[Decoded | str, Future]


class Batcher:
    """An image or a clip gives its row of each output, and a sentence its vector."""

    def __init__(self, encoder: MediaEncoder, max_batch: int | None) -> None:
        self._encoder = encoder
        self.sizes = _within(encoder.batch_sizes(), max_batch)
        self.text_sizes = _within(encoder.text_batch_sizes(), self.sizes[-1])[::2] if encoder.model.reads_text else []
        self._waiting: collections.deque[_Job] = collections.deque()
        self._changed = threading.Condition()
        self._closing = False
        self.metrics = Metrics()
        self._inputs = self.metrics.counter("inputs", "Images, clips and sentences that the model has read.")
        self._batches = self.metrics.counter("batches", "Batches in which it has read them.")
        self.metrics.gauge("waiting_inputs", "Inputs that are decoded, and wait for it.", lambda: len(self._waiting))

    def submit(self, given: Decoded | str) -> Future:
        future: Future = Future()
        with self._changed:
            self._waiting.append((given, future))
            self._changed.notify()
        return future

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._closing = True
                self._changed.notify()
            thread.join()

    def refuse_all(self, refusal: Refusal) -> None:
        with self._changed:
            while self._waiting:
                _, future = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    future.set_exception(refusal)

    def _take(self) -> list[_Job]:
        """Those that have waited longest, of one kind. As many as fill a size, since padding costs as much as work."""
        is_text = isinstance(self._waiting[0][0], str)
        sizes = self.text_sizes if is_text else self.sizes
        alike = [job for job in self._waiting if isinstance(job[0], str) == is_text]
        taken = alike[: max((size for size in sizes if size <= len(alike)), default=sizes[0])]
        futures = {future for _, future in taken}
        self._waiting = collections.deque(job for job in self._waiting if job[1] not in futures)
        return [job for job in taken if job[1].set_running_or_notify_cancel()]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if self._closing:
                    return
                jobs = self._take()
            try:
                results = self.run([given for given, _ in jobs]) if jobs else []
            except Exception as error:
                warn(f"A batch failed: {first_line(error)}")
                for _, future in jobs:
                    future.set_exception(Refusal(500, first_line(error)))
                continue
            self._inputs.inc(len(jobs))
            self._batches.inc(bool(jobs))
            for (_, future), result in zip(jobs, results, strict=True):
                future.set_result(result)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if isinstance(inputs[0], str):
            return list(self._encoder.encode_text_quietly(inputs, self.text_sizes))
        values = self._encoder.encode_quietly(inputs, self.sizes).values
        return [{name: each[row : row + 1] for name, each in values.items()} for row in range(len(inputs))]


def _within(sizes: list[int], most: int | None) -> list[int]:
    return [size for size in sizes if size <= (most or size)] or sizes[:1]
