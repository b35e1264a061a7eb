"""The current rank: raypar's one piece of global state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from raypar.errors import UsageError

if TYPE_CHECKING:
    from raypar.rank.context import Rank
    from raypar.rank.rendezvous import Rendezvous

_current: Rank | None = None
_meeting: Rendezvous | None = None  # This rank's connection to its peers where there is no Ray.
_resets: list[Callable[[], None]] = []


def current() -> Rank:
    """Return this process's rank, as seen from the world that made the running call or object."""
    if _current is None:
        raise UsageError(
            "raypar.current() works only on a rank: call it inside a function given to world.run, "
            "in an object made by world.spawn, or after raypar.init(layout)."
        )
    return _current


def current_or_none() -> Rank | None:
    return _current


def set_current(rank: Rank | None) -> None:
    global _current
    _current = rank


def on_leaving(reset: Callable[[], None]) -> None:
    """Register a function to be called when this process leaves its world.

    A process may leave its world and join another. A module that keeps something of the first forgets it in `reset`.
    """
    _resets.append(reset)


def leave() -> None:
    """Forget the current rank, and all that modules have kept of its world."""
    set_current(None)
    for reset in _resets:
        reset()


@contextlib.contextmanager
def acting_as(rank: Rank) -> Iterator[None]:
    """See this process from another of its layouts, until the `with` block ends."""
    before = _current
    set_current(rank)
    try:
        yield
    finally:
        set_current(before)


def meeting() -> Rendezvous | None:
    return _meeting


def set_meeting(meeting: Rendezvous) -> None:
    global _meeting
    _meeting = meeting
