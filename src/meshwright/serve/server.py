"""Starts the server: claims the port, compiles, answers until told to stop, then finishes what it has begun."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import uvicorn
from fastapi import FastAPI

from meshwright.errors import InputError
from meshwright.io.signals import on_stop_signals
from meshwright.io.terminal import duration, say, warn
from meshwright.parallel.host_memory import release_freed_memory
from meshwright.serve.connections import ACCEPTED_AT_ONCE, Connections
from meshwright.serve.guard import Access, is_loopback, read_origin
from meshwright.serve.refusal import Refusal

_BACKLOG = 2048


@dataclass(frozen=True)
class ServerSettings:
    name: str
    host: str
    port: int
    api_key: str | None
    max_batch: int | None
    max_queue: int
    cache_tokens: int | None
    drain_s: int
    origins: tuple[str, ...] = ()


class Working(Protocol):
    """Whatever runs the model."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def refuse_all(self, refusal: Refusal) -> None: ...


class Server:
    """A subclass checks its own settings, calls this constructor, gets its model ready, and calls `set_up`."""

    limits: dict[str, int]

    def __init__(self, settings: ServerSettings) -> None:
        if settings.api_key is not None and not (
            settings.api_key.isascii() and settings.api_key.split() == [settings.api_key]
        ):
            raise InputError("The API key is empty, or has spaces or letters outside ASCII.", "Choose another.")
        origins = tuple(map(read_origin, settings.origins))
        self._socket = _claim(settings.host, settings.port)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        if not (is_loopback(address) or settings.api_key):
            warn(f"Anyone who can reach {address} can use this server. To prevent that, pass --api-key.")
        self.access = Access(settings.api_key, is_loopback(address), origins)
        self._drain_s = settings.drain_s
        self._started = time.perf_counter()

    def set_up(self, app: FastAPI, worker: Working) -> None:
        release_freed_memory()
        self._startup_s = time.perf_counter() - self._started
        self._worker = worker
        self._uvicorn = _Uvicorn(app, worker, self._drain_s)

    def run(self, ready: Callable[[], None]) -> None:
        with self._socket, on_stop_signals(self.stop), self._worker.running():
            self._socket.listen(_BACKLOG)
            say("Ready", f"{self.url} has the playground, and {self.url}/v1 the API ({duration(self._startup_s)})")
            ready()
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        """Takes no new request, and lets those under way finish. Called again, it does not wait for them."""
        if self._uvicorn.should_exit:
            self._uvicorn.drain_s = 0
        self._uvicorn.should_exit = True


class _Uvicorn(uvicorn.Server):
    def __init__(self, app: FastAPI, worker: Working, drain_s: int) -> None:
        self.connections = Connections(app)
        config = uvicorn.Config(
            self.connections,
            interface="asgi3",
            http=self.connections.protocol(),
            proxy_headers=False,  # Connections are known by the client's real address.
            backlog=ACCEPTED_AT_ONCE,
            log_level="error",
            lifespan="off",
            ws="none",
        )
        super().__init__(config)
        self._worker = worker
        self.drain_s = drain_s

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            each.listen(_BACKLOG)  # asyncio has one number for this queue, and for how many it accepts at once.
        self._watcher = asyncio.create_task(self.connections.watch())

    def capture_signals(self) -> Any:
        """uvicorn would raise the signal again after draining, and so report a clean stop as a failure."""
        return contextlib.nullcontext()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        say("Stopping", f"once the replies under way are done, or in {self.drain_s} seconds")
        closing = asyncio.create_task(super().shutdown(sockets))
        started = time.monotonic()
        while not (await asyncio.wait([closing], timeout=0.1))[0]:
            overdue_s = time.monotonic() - started - self.drain_s
            if overdue_s > 0:
                self._worker.refuse_all(Refusal(503, "The server is stopping.", "shutting_down"))
            self.force_exit = overdue_s > 1  # Whoever is still connected is not reading.


def _claim(host: str, port: int) -> socket.socket:
    """Binds before the long start, so that a port in use is reported at once. It listens only when ready."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            claimed = on_failure.enter_context(socket.socket(family, kind, protocol))
            claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            claimed.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.",
                "Choose another --port or --host. Port 0 takes any that is free.",
            ) from error
        on_failure.pop_all()
    return claimed
