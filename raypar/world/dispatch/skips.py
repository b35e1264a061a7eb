"""Which calls must not run, because an earlier one failed or was cancelled."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass


@dataclass(eq=False)
class Setback:
    """A call that failed or was cancelled."""

    name: str
    error: BaseException
    seen_at: float = math.inf  # When the program learnt of it, in the order in which calls are submitted.


class Skips:
    """Remembers the failures that each thread or task has yet to see.

    A call is skipped if its author submitted it before learning of a setback of an earlier call on one of its objects.
    A skipped call passes the setback on to its other objects. Calls must be brought here in the order of submission.
    """

    def __init__(self) -> None:
        self._setbacks: dict[tuple[Hashable, str], list[Setback]] = {}  # By author and object.

    def __bool__(self) -> bool:
        return bool(self._setbacks)

    def add(self, author: Hashable, objects: Collection[str], setback: Setback) -> None:
        for key in objects:
            if setback not in (known := self._setbacks.setdefault((author, key), [])):
                known.append(setback)

    def reason_to_skip(self, author: Hashable, objects: Collection[str], submitted: int) -> Setback | None:
        """Return the failure for which a call must be skipped, if there is one."""
        known = (setback for key in objects for setback in self._setbacks.get((author, key), ()))
        reason = max((setback for setback in known if submitted < setback.seen_at), key=_seen_at, default=None)
        if reason is not None:
            self.add(author, objects, reason)
        return reason

    def forget_seen(self, before: int) -> None:
        """Forget the failures that were seen `before` a moment.

        No call that was submitted before that may still be queued.
        """
        unseen = {
            key: [setback for setback in known if setback.seen_at > before] for key, known in self._setbacks.items()
        }
        self._setbacks = {key: known for key, known in unseen.items() if known}


def _seen_at(setback: Setback) -> float:
    return setback.seen_at
