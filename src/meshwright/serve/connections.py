"""Closes the connections that hold a file descriptor or a reply, and make no use of it."""

import asyncio
import contextlib
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_TIMEOUT_S = 10
UNREAD_TIMEOUT_S = 30
MAX_CONNECTIONS = 4096
MAX_UNREAD = 32
ACCEPTED_AT_ONCE = 32
_SPARE_FILES = 8 * ACCEPTED_AT_ONCE  # For the process itself, and for connections that are not yet counted.
_SWEEP_S = 0.5


@dataclass
class _Connection:
    transport: Any
    state: Literal["idle", "receiving", "answering"] = "idle"
    since: float = field(default_factory=time.monotonic)
    unsent: int = 0  # Bytes, at the last sweep.
    unsent_since: float = 0.0


class Connections:
    """Wraps the application, to see which connections have a request under way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: dict[Any, _Connection] = {}  # By the client's address, in the order of their last activity.
        self.limit = max(16, _file_limit(MAX_CONNECTIONS + _SPARE_FILES) - _SPARE_FILES)

    def protocol(self) -> type[asyncio.Protocol]:
        connections = self

        class Watched(H11Protocol):
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                self._peer = tuple(transport.get_extra_info("peername") or ())[:2]
                connections._add(self._peer, transport)

            def connection_lost(self, exc: Exception | None) -> None:
                connections._open.pop(self._peer, None)
                super().connection_lost(exc)

        return Watched

    def _add(self, peer: Any, transport: Any) -> None:
        """When all places are taken, the connection that has waited longest without a whole request gives way."""
        self._open[peer] = _Connection(transport)
        if len(self._open) > self.limit:
            self._close(next(key for key, each in self._open.items() if each.state != "answering"))

    def _close(self, peer: Any) -> None:
        self._open.pop(peer).transport.abort()

    def _enter(self, peer: Any, state: Any) -> None:
        if connection := self._open.pop(peer, None):
            connection.state = state
            connection.since = time.monotonic()
            self._open[peer] = connection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = tuple(scope.get("client") or ())

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._enter(peer, "answering")
            return message

        self._enter(peer, "receiving")  # The body has a time limit of its own.
        try:
            await self._app(scope, receiving, send)
        finally:
            self._enter(peer, "idle")

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._sweep(time.monotonic())

    def _sweep(self, now: float) -> None:
        stalled = []
        for peer, each in list(self._open.items()):
            unsent = each.transport.get_write_buffer_size()
            if unsent != each.unsent:
                each.unsent = unsent
                each.unsent_since = now
                each.since = now
            elif unsent:
                stalled.append((each.unsent_since, peer))
            elif each.state == "idle" and now - each.since > HEAD_TIMEOUT_S:
                self._close(peer)
        for rank, (since, peer) in enumerate(sorted(stalled, reverse=True)):
            if rank >= MAX_UNREAD or now - since > UNREAD_TIMEOUT_S:
                self._close(peer)


def _file_limit(wanted: int) -> int:
    """How many files this process may open, after asking for up to `wanted`."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if soft < 0 else min(soft, wanted)
