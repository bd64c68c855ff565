"""Decides who may ask, before a request's body is read."""

import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshwright.errors import InputError
from meshwright.serve.metrics import Metrics
from meshwright.serve.refusal import Refusal

_OPEN_PATHS = ("/", "/health", "/playground.js", "/shared.js", "/tokens.js", "/playground.css")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _split(address: str) -> tuple[str, str]:
    """The host with its port, and without."""
    try:
        parts = urlsplit(address.lower())
    except ValueError:
        return "", ""
    return parts.netloc, parts.hostname or ""


@dataclass(frozen=True)
class Access:
    api_key: str | None
    local_only: bool
    origins: tuple[str, ...]  # Sites whose pages may use the server; "*" is all.


def read_origin(text: str) -> str:
    """As browsers spell it."""
    origin = text.strip().lower().rstrip("/")
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z+-]*://[^/*\s]+", origin):
        raise InputError(f"--cors is {text!r}, which is not a site.", "Give one such as https://example.com, or '*'.")
    return origin


class Guard:
    """With a key, it asks for the key. Without, it keeps other sites' pages from using a visitor's browser."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._api_key = access.api_key
        self._metrics = metrics

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        if path in _OPEN_PATHS:
            return None
        if self._api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._api_key.encode()):
                return None
            return Refusal(401, "The API key is missing or wrong. Send: Authorization: Bearer KEY", "invalid_api_key")
        address, host = _split("//" + headers.get("host", "localhost"))
        if self._access.local_only and not is_loopback(host):
            return Refusal(403, "This server answers only to localhost. Behind a proxy, start it with --api-key.")
        origin = headers.get("origin")
        if origin is not None and _split(origin)[0] != address and {"*", origin}.isdisjoint(self._access.origins):
            return Refusal(403, "Pages of other sites may not use this server, unless it is started with --cors SITE.")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1/"):
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, counting)
