"""Decides who may ask, before a request's body is read."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshwright.serve.metrics import Metrics
from meshwright.serve.refusal import Refusal

_OPEN_PATHS = ("/", "/health", "/playground.js", "/playground.css")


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


class Guard:
    """With a key, it asks for the key. Without, it keeps other sites' pages from using a visitor's browser."""

    def __init__(self, app: ASGIApp, api_key: str | None, local_only: bool, metrics: Metrics) -> None:
        self._app, self._api_key, self._local_only, self._metrics = app, api_key, local_only, metrics

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        if path in _OPEN_PATHS:
            return None
        if self._api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._api_key.encode()):
                return None
            return Refusal(401, "The API key is missing or wrong. Send: Authorization: Bearer KEY", "invalid_api_key")
        address, host = _split("//" + headers.get("host", "localhost"))
        if self._local_only and not is_loopback(host):
            return Refusal(403, "This server answers only to localhost. Behind a proxy, start it with --api-key.")
        if "origin" in headers and _split(headers["origin"])[0] != address:
            return Refusal(403, "Pages of other sites may not use this server.")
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
