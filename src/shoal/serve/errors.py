"""`ApiError`, a refusal or failure with its HTTP status, and its form in OpenAI's and Anthropic's APIs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse

from shoal.errors import ShoalError
from shoal.llm.prompts import PromptTooLongError
from shoal.llm.request import UnavailableError

MAX_MESSAGE_CHARS = 2000
"""A message may quote the request, so it is cut to this length."""

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {
    401: "invalid_api_key",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class ApiError(ShoalError):
    """`param` names the field at fault, and `code` is a cause that OpenAI's clients know."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message if len(message) <= MAX_MESSAGE_CHARS else f"{message[:MAX_MESSAGE_CHARS]}…")
        self.status, self.param, self.code = status, param, code or _OPENAI_CODES.get(status)
        self.headers: Mapping[str, str] | None = _HEADERS.get(status)

    def in_openai_form(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def in_anthropic_form(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def unsupported(name: str, advice: str = "leave it out") -> ApiError:
    """The refusal of an option that would change the result, and that the server cannot honour."""
    return ApiError(f"{name} is not supported: {advice}", param=name, code="unsupported_parameter")


def server_error(error: BaseException) -> ApiError:
    """The error for a failure that is not the request's fault."""
    if isinstance(error, ShoalError):
        return ApiError(str(error), 503 if isinstance(error, UnavailableError) else 500)
    if isinstance(error, MemoryError):
        return ApiError("the server is out of memory", 503)
    return ApiError(f"a bug in Shoal raised {type(error).__name__}: the server's log has the details", 500)


async def error_response(request: HTTPConnection, cause: Exception) -> JSONResponse:
    """The response to any exception, in the form of the API that the request used."""
    path = request.scope["path"]
    if isinstance(cause, ApiError):
        error = cause
    elif isinstance(cause, HTTPException):
        error = ApiError(f"{cause.detail}: {request.scope['method']} {path}", cause.status_code)
        error.headers = cause.headers
    elif isinstance(cause, PromptTooLongError):  # agents shorten their history on these words or this code
        error = ApiError(f"prompt is too long: {cause}", code="context_length_exceeded")
    elif isinstance(cause, ShoalError) and not isinstance(cause, UnavailableError):
        error = ApiError(str(cause))
    else:
        error = server_error(cause)
        if not isinstance(cause, ShoalError):  # uvicorn logs these, and then closes the connection
            error.headers = {"connection": "close"}
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = error.in_anthropic_form() if is_anthropic else error.in_openai_form()
    return JSONResponse(body, error.status, error.headers)
