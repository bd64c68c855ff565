"""Tells a service's passing failures from the user's mistakes. `launch` tries again only after the first kind."""

import re
from collections.abc import Iterator

from meshwright.errors import MeshwrightError, first_line

_PASSING = (408, 429, 500, 502, 503, 504)
# Python's, aiohttp's and botocore's, by name, as those clients are optional.
_LOST_CONNECTIONS = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
}
_TENSORSTORE_GAVE_UP = re.compile(r"All \d+ retry attempts failed|\b(?:UNAVAILABLE|DEADLINE_EXCEEDED): ")


def _with_its_causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause:
        yield cause
        cause = cause.__cause__


def _http_status(error: BaseException) -> object:
    """Each client keeps it somewhere else. TensorStore has it only in the message."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if match := re.search(r"http_response_code='(\d+)'", str(error)):
        return int(match[1])
    return getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)


def raise_if_outage(error: BaseException, what: str) -> None:
    """`what` is the start of the message."""
    for cause in _with_its_causes(error):
        if (status := _http_status(cause)) in _PASSING:
            raise MeshwrightError(
                f"{what}: the service answered with status {status} ({first_line(cause)})",
                "It is busy or down. Run the same command again in a few minutes.",
            ) from error


def raise_if_unreachable(error: BaseException, what: str) -> None:
    """For a bucket, where a lost connection is an outage too. A path that is taken for a hub's id may be a typo."""
    raise_if_outage(error, what)
    for cause in _with_its_causes(error):
        classes = {each.__name__ for each in type(cause).__mro__}
        if classes & _LOST_CONNECTIONS or _TENSORSTORE_GAVE_UP.search(str(cause)):
            raise MeshwrightError(
                f"{what}: the connection failed ({type(cause).__name__}: {first_line(cause)})",
                "Check the network and the service's address, and run the same command again.",
            ) from error
