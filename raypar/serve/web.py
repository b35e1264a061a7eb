"""What all of raypar's HTTP answers share: bounded bodies, and errors in OpenAI's shape with no traceback."""

from __future__ import annotations

import logging
import secrets
from typing import Any

from fastapi.encoders import jsonable_encoder
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from raypar.errors import RankError
from raypar.llm.errors import BadRequest
from raypar.serve.host import LOST

MOST_BODY_BYTES = 1 << 20


class Refusal(Exception):
    """A request that gets an HTTP error, with the `param` and `code` of OpenAI's errors."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def queue_full() -> Refusal:
    return Refusal(503, "The server's queue is full. Try again.", code="queue_full")


async def read_body(request: Request, most: int) -> bytes:
    """Read a request's body, and refuse it as soon as it is past the limit."""
    declared = request.headers.get("content-length", "")
    body = bytearray()
    too_large = Refusal(413, f"The request's body is larger than the limit of {most:,} bytes.", code="body_too_large")
    if declared.isdecimal() and int(declared) > most:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)


def error_fields(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return an error's status and body. Only the log has an unexpected error, which may tell of other clients' data."""
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, BadRequest):
        refusal = Refusal(400, str(error), error.param, error.code)
    elif chosen := _http_exception(error):
        refusal = Refusal(chosen.status_code, str(chosen.detail))
    elif isinstance(error, LOST):
        refusal = Refusal(503, "This replica has lost a rank, and is being replaced. Try again.", code="replica_lost")
    else:
        incident = secrets.token_hex(4)
        logging.getLogger("ray.serve").error("A request failed, as error %s.", incident, exc_info=error)
        refusal = Refusal(500, f"The request failed. The server's log has the cause, as error {incident}.")
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return refusal.status, {
        "error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    }


def error_response(error: Exception) -> JSONResponse:
    status, body = error_fields(error)
    if chosen := _http_exception(error):  # Clients of FastAPI look for `detail`.
        return JSONResponse({**body, "detail": jsonable_encoder(chosen.detail)}, status, chosen.headers)
    return JSONResponse(body, status, {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status))


def _http_exception(error: Exception) -> HTTPException | None:
    """The one that the user's code raised on a rank, to choose the status."""
    return error.__cause__ if isinstance(error, RankError) and isinstance(error.__cause__, HTTPException) else None
