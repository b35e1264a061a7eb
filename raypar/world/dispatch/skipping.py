"""Which queued calls must not run, because an earlier one failed or was cancelled."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple


class Setback(NamedTuple):
    """A call that failed or was cancelled."""

    name: str
    error: BaseException
    moment: int  # When that happened, in the order in which calls are submitted.


class Skips:
    """A call is skipped if its author submitted it before a setback of an earlier call on one of its objects.

    A skipped call passes the setback on to its other objects. Calls must be brought here in the order of submission.
    """

    def __init__(self) -> None:
        self._setbacks: dict[tuple[Hashable, str], Setback] = {}  # By author and object.

    def add(self, author: Hashable, objects: Collection[str], setback: Setback) -> None:
        for key in objects:
            known = self._setbacks.get((author, key))
            if known is None or known.moment < setback.moment:
                self._setbacks[author, key] = setback

    def reason_to_skip(self, author: Hashable, objects: Collection[str], submitted: int) -> Setback | None:
        known = (self._setbacks.get((author, key)) for key in objects)
        reason = max((each for each in known if each and submitted < each.moment), key=_moment, default=None)
        if reason is not None:
            self.add(author, objects, reason)
        return reason

    def clear(self) -> None:
        """With no call queued, every later one is submitted after all setbacks so far."""
        self._setbacks.clear()


def _moment(setback: Setback) -> int:
    return setback.moment
