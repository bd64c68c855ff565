"""Tells a service's passing failures from the user's mistakes. `launch` tries again only after the first kind."""

import re

from meshwright.errors import MeshwrightError, first_line

_PASSING = (408, 429, 500, 502, 503, 504)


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
    cause: BaseException | None = error
    while cause:
        if (status := _http_status(cause)) in _PASSING:
            raise MeshwrightError(
                f"{what}: the service answered with status {status} ({first_line(cause)})",
                "It is busy or down. Run the same command again in a few minutes.",
            ) from error
        cause = cause.__cause__
