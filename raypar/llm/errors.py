"""The error for a request that cannot be answered as it is."""

from __future__ import annotations

from raypar.errors import UsageError


class BadRequest(UsageError):
    """A request is wrong. Over HTTP it gets a 400, with the `param` and `code` of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
