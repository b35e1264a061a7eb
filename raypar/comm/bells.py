"""Small messages between the members of a group on one node, with no system call while the receiver is awake.

Each ordered pair of members has a POSIX semaphore and two places for a card, in the sender's shared memory. POSIX
counts `sem_post` and a successful wait as synchronising memory, so this holds on any processor.
"""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable

from raypar.comm.wire import spare_cores

BYTES = 128  # For one pair: the semaphore, then the cards.
CARDS = (slice(64, 88), slice(96, 120))
SPINS, YIELDS = 60, 200  # About 0.03 ms and 0.5 ms. Waking a core that has gone to sleep costs more than a message.
SLICE_SECONDS = 0.02

_libc = ctypes.CDLL(None)
_quick = ctypes.PyDLL(None)  # Keeps the GIL.


class Bell:
    """One direction of one pair."""

    def __init__(self, memory: memoryview) -> None:
        self.cards = [memory[each] for each in CARDS]
        self._semaphore = (ctypes.c_char * 64).from_buffer(memory)
        self._post, self._try = _quick.sem_post, _libc.sem_trywait
        self._spins = range(SPINS if spare_cores() >= 0 else 1)

    def create(self) -> None:
        if _libc.sem_init(self._semaphore, 1, 0):
            raise OSError("this system has no semaphores that processes can share")

    def ring(self) -> None:
        self._post(self._semaphore)

    def wait(self, spin: bool, is_hopeless: Callable[[], object]) -> bool:
        """Take one ring. False if none is left and `is_hopeless`."""
        semaphore, take = self._semaphore, self._try
        if spin:
            for _ in self._spins:
                if not take(semaphore):
                    return True
            for _ in range(YIELDS):
                os.sched_yield()  # Where processes outnumber cores, this is what lets the peer run.
                if not take(semaphore):
                    return True
        while True:
            seconds, nanoseconds = divmod(time.time_ns() + int(SLICE_SECONDS * 1e9), 10**9)
            if not _libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(seconds, nanoseconds)):
                return True
            if is_hopeless():
                return not take(semaphore)
