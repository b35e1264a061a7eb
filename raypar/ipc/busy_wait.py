"""When to wait awake. Waking a process that has gone to sleep costs more than a small message."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from os import sched_yield
from time import monotonic

SPIN_SECONDS = 0.001
MOST_REST_SECONDS = 1.0

Poll = Callable[[int], object]  # Given a timeout of 0, it says at once whether the awaited thing has come.

_libc = ctypes.CDLL(None)


class AdaptiveSpin:
    """Spins while the other side has lately been quick, and no busy process wants the core."""

    def __init__(self) -> None:
        self._was_quick = False
        self._rest_until = 0.0

    def wait(self, poll: Poll, sleep: Callable[[float], bool], deadline: float) -> bool:
        """Wait until `deadline`, awake at first if that is likely to pay.

        `sleep` waits until the time that it is given. Returns whether the awaited thing has come.
        """
        began = monotonic()
        if self._was_quick and self._rest_until < began < deadline:
            has_come = spin(poll, min(began + SPIN_SECONDS, deadline))
            now = monotonic()
            # A busy process keeps a yielded core for a whole time slice, whereas a sleeper is woken at once.
            if now - began > 2 * SPIN_SECONDS:
                self._rest_until = now + min(10 * (now - began), MOST_REST_SECONDS)
            if has_come:
                return True
        has_come = sleep(deadline)
        self._was_quick = has_come and monotonic() - began < SPIN_SECONDS
        return has_come


def spin(poll: Poll, until: float) -> bool:
    """Poll without sleeping until the time `until`. Returns whether the awaited thing has come."""
    while True:
        sched_yield()  # Where processes outnumber cores, this is what lets the other side run.
        if poll(0):
            return True
        if monotonic() >= until:
            return False
        _libc.sched_yield()  # Unlike Python's, this also lets the process's other threads have the GIL.
        if poll(0):
            return True
