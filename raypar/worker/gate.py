"""Which calls a rank may start, and stopping the one that runs."""

from __future__ import annotations

import signal
import sys
import threading
import time
from types import CodeType, FrameType

from raypar.protocol.calls import PlainTicket
from raypar.sources import Origin, origin_of

INTERRUPT_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
GRACE_SECONDS = 0.05  # For a rank to unwind, or to raise an error of its own.
REPEAT_SECONDS = 0.5  # A `finally` block gets this long; a bare `except` cannot swallow it for ever.
IMPORT_SECONDS = 20.0  # An import that is cut short can leave its package broken for good.


class Interrupted(KeyboardInterrupt):
    """Raised in user code whose call has failed elsewhere. Ray's own waits let only a KeyboardInterrupt through."""


class Gate:
    """Shared by the main thread, which runs calls, and the thread that takes the coordinator's orders."""

    def __init__(self, user_code: CodeType) -> None:
        self.ticket: PlainTicket | None = None
        self.running = False
        self.interrupted = False
        self._user_code = user_code
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._turn, self._limit, self._undecided = 0, 0, False
        self._stopping_since: float | None = None
        self._raised_at = 0.0
        signal.signal(INTERRUPT_SIGNAL, self._on_signal)

    def enter(self, ticket: PlainTicket) -> bool:
        """Start a call, unless its turn is over. All ranks decide alike."""
        turn, number = ticket
        with self.lock:
            while self._undecided:
                self._changed.wait()
            if turn != self._turn or number > self._limit:
                return False
            self.ticket, self.interrupted, self._stopping_since = ticket, False, None
            self.running = True
            return True

    def leave(self) -> None:
        self.running = False
        if self._stopping_since is not None:  # If `stop` sets it only after this, it will find the call over.
            with self.lock:
                self._changed.notify_all()

    def open(self, turn: int) -> None:
        self._set(turn, sys.maxsize)

    def pause(self) -> None:
        """Hold new calls until the coordinator knows the last that any rank has started."""
        with self._changed:
            self._undecided = True

    def limit(self, number: int) -> None:
        self._set(self._turn, number)

    def stop(self, seconds: float) -> None:
        """Interrupt the running call, if any, and wait a while for it to end."""
        deadline = time.monotonic() + seconds
        with self._changed:
            if self.running and self._stopping_since is None:
                self._stopping_since = time.monotonic()
            while not self._changed.wait_for(lambda: not self.running, GRACE_SECONDS) and time.monotonic() < deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _set(self, turn: int, limit: int) -> None:
        with self._changed:
            self._turn, self._limit, self._undecided = turn, limit, False
            self._changed.notify_all()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now, since = time.monotonic(), self._stopping_since
        if since is None or (self.interrupted and now - self._raised_at < REPEAT_SECONDS):
            return
        while frame is not None and frame.f_code is not self._user_code:
            origin = origin_of(frame.f_code.co_filename)
            if origin is Origin.COMM or (origin is Origin.IMPORT and now - since < IMPORT_SECONDS):
                return  # The abort wakes our own waits, and they leave their locks in order.
            frame = frame.f_back
        if frame is not None:
            self.interrupted, self._raised_at = True, now
            raise Interrupted("raypar stopped this call: it failed on another rank, or was cancelled")
