"""Reads a request's body within limits of size and time."""

import asyncio
import codecs
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from meshwright.serve.refusal import Refusal

CLIENT_LEFT = 499  # As nginx counts it.
_BODY_TIMEOUT_S = 30


def max_body_bytes(context: int) -> int:
    return max(2**20, 16 * context)


async def read_object(request: Request, context: int) -> dict[str, Any]:
    return parse_object(await read_body(request, max_body_bytes(context)))


async def read_body(request: Request, limit: int) -> bytearray:
    raw = bytearray()
    too_large = Refusal(413, f"The body is over the limit of {limit:,} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for part in request.stream():
                raw += part
                if len(raw) > limit:
                    raise too_large
    except TimeoutError as error:
        raise Refusal(408, f"The body did not arrive within {_BODY_TIMEOUT_S} seconds.") from error
    except ClientDisconnect as error:
        raise Refusal(CLIENT_LEFT, "The client left.") from error
    return raw


def parse_object(raw: bytes | bytearray) -> dict[str, Any]:
    try:
        given = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from error
    if not isinstance(given, dict):
        raise Refusal(400, "The body should be a JSON object.")
    return given


async def until_gone(request: Request) -> None:
    """The server also reports a disconnect once the response has ended, however it ended."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
