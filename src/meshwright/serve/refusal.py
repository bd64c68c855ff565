"""An error, in the shape that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse

from meshwright.errors import InputError, MeshwrightError, OptionError, PromptTooLongError, first_line
from meshwright.io.terminal import printable

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": printable(message), "type": kind, "param": param, "code": code}
        }

    @classmethod
    def of(cls, error: BaseException, param: str | None = None) -> "Refusal":
        if not isinstance(error, MeshwrightError):
            return cls(500, f"{type(error).__name__}: {first_line(error)}")
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        param = error.option if isinstance(error, OptionError) else param
        message = f"{error.problem[:1].upper()}{error.problem[1:]} {error.fix}"
        return cls(400 if isinstance(error, InputError) else 500, message, code, param)

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))
