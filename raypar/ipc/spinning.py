"""When to wait awake. Waking a process that has gone to sleep costs more than a small message."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from os import sched_yield
from time import monotonic

BRISK_SECONDS = 0.001
MOST_REST_SECONDS = 1.0

Look = Callable[[int], object]  # Given 0, it says at once whether the thing has come.

_libc = ctypes.CDLL(None)


class AdaptiveSpin:
    """Spins while the other side has lately been quick, and no busy process wants the core."""

    def __init__(self) -> None:
        self._brisk = False
        self._rest_until = 0.0

    def wait(self, look: Look, sleep: Callable[[float], bool], deadline: float) -> bool:
        began = monotonic()
        if self._brisk and self._rest_until < began < deadline:
            until = began + BRISK_SECONDS
            has_come = spin(look, until if until < deadline else deadline)
            if (now := monotonic()) > until + BRISK_SECONDS:  # A yield gave away a whole time slice. Sleep does not.
                self._rest_until = now + min(10 * (now - began), MOST_REST_SECONDS)
            if has_come:
                return True
        has_come = sleep(deadline)
        self._brisk = has_come and monotonic() - began < BRISK_SECONDS
        return has_come


def spin(look: Look, until: float) -> bool:
    while True:
        sched_yield()  # Where processes outnumber cores, this is what lets the other side run.
        if look(0):
            return True
        if monotonic() >= until:
            return False
        _libc.sched_yield()  # Unlike Python's, this also lets the process's other threads have the GIL.
        if look(0):
            return True
