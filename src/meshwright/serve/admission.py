"""What keeps a server that takes uploads from holding more than it can, and the forms that uploads come in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, ClassVar, Self

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from meshwright.errors import first_line, suggest
from meshwright.serve.reading import until_gone
from meshwright.serve.refusal import Refusal

_HELD_BYTES = 2**29  # Of all the bodies under way.


class Allowance:
    """What is shared among the requests under way. Only the event loop touches it."""

    def __init__(self, size: int, when_full: str) -> None:
        self.size = size
        self.free = size
        self._when_full = when_full

    @classmethod
    def of_bodies(cls) -> Self:
        return cls(_HELD_BYTES, "Too many uploads are under way.")

    @contextlib.contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        if amount > self.free:
            raise Refusal(429, f"{self._when_full} Try again shortly.", "queue_full")
        self.free -= amount
        try:
            yield
        finally:
            self.free += amount


class Parameters(BaseModel):
    """Those of a request, from JSON or from a form."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    files: ClassVar[tuple[str, ...]] = ()  # The keys that are read apart from these.

    model: str = ""
    user: str = ""

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        for key in given:
            if key not in cls.model_fields:
                message = f"There is no parameter {key[:80]!r}. {suggest(key[:80], [*cls.files, *cls.model_fields])}"
                raise Refusal(400, message, "unknown_parameter", key[:80])
        try:
            return cls.model_validate({key: value for key, value in given.items() if value not in (None, "")})
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal(400, f"{first['loc'][0]}: {first['msg']}.", param=str(first["loc"][0])) from error


@contextlib.asynccontextmanager
async def parsed_form(request: Request, body: bytearray, most_parts: int) -> AsyncIterator[FormData]:
    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**20):
            yield bytes(body[start : start + 2**20])
            await asyncio.sleep(0)

    stream: Any = parts()
    try:
        form = await MultiPartParser(request.headers, stream, max_files=most_parts, max_fields=most_parts).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise Refusal(400, f"The body is not a form: {first_line(getattr(error, 'message', error))}") from error
    try:
        yield form
    finally:
        await form.close()


async def unless_gone(request: Request, work: Awaitable[Any]) -> Any:
    """None if the client leaves first, which also frees its places."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(until_gone(request))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()
