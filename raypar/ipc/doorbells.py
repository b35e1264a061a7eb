"""Doorbells: one process on a node wakes another, and hands it a small header.

Each ordered pair has a POSIX semaphore and two places for a header, in the sender's shared memory. POSIX counts
`sem_post` and a successful wait as synchronising memory, so this holds on any processor.
"""

from __future__ import annotations

import _multiprocessing
import ctypes
from collections.abc import Callable
from time import monotonic

from raypar.ipc import busy_wait

BYTES = 128  # For one pair: the semaphore, then the headers.
HEADERS = (slice(64, 88), slice(96, 120))
YIELD_SECONDS = 0.0005
SLICE_SECONDS = 0.02
_COUNTING = 1  # The kind of SemLock that is a plain semaphore.

_libc = ctypes.CDLL(None)


class Doorbell:
    """One direction of one pair. Keep it for as long as its `ring` or `take` is in use."""

    def __init__(self, memory: memoryview) -> None:
        self.headers = [memory[header] for header in HEADERS]
        self._memory = (ctypes.c_char * 64).from_buffer(memory)
        # Python's own wrapper, on a semaphore that has no name. It takes a fifth of the time of a call through ctypes.
        if (wrapper := getattr(_multiprocessing, "SemLock", None)) is None:
            raise OSError("this Python was built without semaphores")
        semaphore = wrapper._rebuild(ctypes.addressof(self._memory), _COUNTING, wrapper.SEM_VALUE_MAX, None)
        self.ring: Callable[[], None] = semaphore.release
        self.take: Callable[..., bool] = semaphore.acquire  # take(False), or take(True, seconds).

    def create(self) -> None:
        """Initialise the semaphore. One of the two processes does this, before either uses it."""
        if _libc.sem_init(self._memory, 1, 0):
            raise OSError("this system has no semaphores that processes can share")

    def wait(self, spin: bool, is_hopeless: Callable[[], object]) -> bool:
        """Take one ring. False if none is left and `is_hopeless`."""
        take = self.take
        if take(False) or (spin and busy_wait.spin(take, monotonic() + YIELD_SECONDS)):
            return True
        while not take(True, SLICE_SECONDS):
            if is_hopeless():
                return take(False)
        return True
