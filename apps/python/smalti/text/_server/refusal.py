"""Errors, in the form that OpenAI's clients read."""

import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from smalti._errors import InvalidInput, Overloaded, Unsupported
from smalti.text._models.tokenizer import TooLong

log = logging.getLogger("smalti.text")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HEADERS[503] = _HEADERS[429]


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def response(self) -> JSONResponse:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": f"{self!s:.1000}",  # It may quote the request
            "type": "rate_limit_error" if self.status == 429 else kind,
            "param": self.param and self.param[:200],
            "code": self.code,
        }
        return JSONResponse(
            {"error": error}, self.status, self.headers or _HEADERS.get(self.status)
        )


def refusal_of(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, error.detail, headers=error.headers)
        case TooLong():
            return Refusal(400, str(error), code="context_length_exceeded")
        case Overloaded():
            return Refusal(429, str(error))
        case InvalidInput() | Unsupported():
            return Refusal(400, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(500, str(error) or type(error).__name__)
