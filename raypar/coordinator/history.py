"""How earlier leases ended, for callers that ask about a call after its lease is over."""

from __future__ import annotations

from typing import Any, TypeVar

from raypar.errors import RayparError
from raypar.protocol.calls import CallId

T = TypeVar("T")
MOST_LEASES = 4096
MOST_ERRORS = 64  # One can hold every rank's stack.


class History:
    """The last call and the root cause of each recent lease."""

    def __init__(self) -> None:
        self._last_calls: dict[int, int] = {}  # By lease.
        self._root_causes: dict[CallId, RayparError] = {}

    def end_lease(self, last: CallId, root_cause: RayparError | None = None) -> None:
        """`root_cause` is that of the lease's `last` call, if that failed."""
        self._last_calls[last.lease] = last.number
        _trim(self._last_calls, MOST_LEASES)
        if root_cause is not None:
            self._root_causes[last] = root_cause
            _trim(self._root_causes, MOST_ERRORS)

    def was_refused(self, call: CallId) -> bool:
        """Whether a call's lease, which is over, ended before the call."""
        return call.number > self._last_calls.get(call.lease, 0)

    def ended_before(self, call: CallId) -> bool:
        """Whether its lease is known to have ended before it."""
        return call.lease in self._last_calls and self.was_refused(call)

    def root_cause(self, call: CallId) -> RayparError | None:
        return self._root_causes.get(call)

    def latest_root_cause(self, since_lease: int) -> RayparError | None:
        return next((error for call, error in reversed(self._root_causes.items()) if call.lease >= since_lease), None)


def _trim(entries: dict[T, Any], most: int) -> None:
    if len(entries) > most:
        del entries[next(iter(entries))]
