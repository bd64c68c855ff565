"""Steps each replica of the engine on a thread of its own, and carries its deltas to the event loop."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from meshwright.engine.engine import Engine
from meshwright.engine.request import Delta, Request
from meshwright.engine.serving import Serving
from meshwright.errors import first_line
from meshwright.io.terminal import warn
from meshwright.serve.metrics import EngineMetrics
from meshwright.serve.refusal import Refusal


class Worker:
    def __init__(self, engine: Serving, max_queue: int) -> None:
        self.engine = engine
        self.max_queue = max_queue
        self.metrics = EngineMetrics(engine)
        # Those with sequences running or waiting. Only the event loop touches it.
        self.handles: set[RequestHandle] = set()
        self._alarms = {replica: threading.Event() for replica in engine.replicas}
        self._closing = False

    @property
    def capacity(self) -> int:
        return self.engine.max_running + self.max_queue

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._work, args=[each], name="engine", daemon=True) for each in self._alarms
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._wake()
            for thread in threads:
                thread.join()

    def _wake(self) -> None:
        for alarm in self._alarms.values():
            alarm.set()

    def _work(self, replica: Engine) -> None:
        while not self._closing:
            self._alarms[replica].wait()
            self._alarms[replica].clear()
            while replica.busy and not self._closing:
                try:
                    replica.step()
                except Exception as error:  # The engine has passed it to each client, and has started afresh.
                    warn(f"A step failed: {first_line(error)}")

    @property
    def num_open(self) -> int:
        return sum(each.num_open for each in self.handles)

    def refuse_all(self, refusal: Refusal) -> None:
        for handle in list(self.handles):
            handle.refuse(refusal)

    def check_room(self, count: int) -> None:
        if self.num_open + count > self.capacity:
            raise Refusal(429, f"The queue of {self.max_queue} is full. Try again shortly.", "queue_full")

    def submit(self, requests: list[Request]) -> "RequestHandle":
        self.check_room(len(requests))
        return self.admit(requests)

    def admit(self, requests: list[Request]) -> "RequestHandle":
        """For a caller that has made sure of its place."""
        handle = RequestHandle(self, requests)
        self._wake()
        return handle


class RequestHandle:
    """The sequences of one HTTP request."""

    def __init__(self, worker: Worker, requests: list[Request]) -> None:
        self._worker = worker
        self._requests = requests
        self._started = time.monotonic()
        self._events: asyncio.Queue[tuple[int, Delta | BaseException] | None] = asyncio.Queue()
        self._begun: set[int] = set()
        soon: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        self._open = {
            index: worker.engine.submit(request, functools.partial(soon, self._receive, index))
            for index, request in enumerate(requests)
        }
        worker.handles.add(self)
        self.cancelled = False

    @property
    def num_open(self) -> int:
        return len(self._open)

    def _receive(self, index: int, event: Delta | BaseException) -> None:
        if index not in self._open:
            return
        self._events.put_nowait((index, event))
        if isinstance(event, BaseException):
            self._end(index, "error")
            return
        metrics = self._worker.metrics
        seconds = time.monotonic() - self._started
        metrics.generated_tokens.inc(len(event.tokens))
        if index not in self._begun:
            self._begun.add(index)
            metrics.first_token.observe(seconds)
            metrics.prompt_tokens.inc(len(self._requests[index].prompt))
            metrics.reused_tokens.inc(event.num_reused)
        if event.finish_reason:
            metrics.duration.observe(seconds)
            self._end(index, event.finish_reason)

    def _end(self, index: int, reason: str) -> None:
        self._open.pop(index).over = True
        self._worker.metrics.texts.labels(reason).inc()
        if not self._open:
            self._worker.handles.discard(self)
            self._events.put_nowait(None)

    def cancel(self) -> None:
        """Frees whatever is still running or waiting."""
        for index in list(self._open):
            self.cancelled = True
            self._end(index, "cancelled")

    def refuse(self, refusal: Refusal) -> None:
        self._events.put_nowait((0, refusal))
        self.cancel()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        while (event := await self._events.get()) is not None:
            index, delta = event
            if isinstance(delta, BaseException):
                raise delta if isinstance(delta, Refusal) else Refusal.of(delta)
            yield index, delta
