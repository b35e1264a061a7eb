"""Which calls a rank may start, and stopping the one that runs."""

from __future__ import annotations

import signal
import sys
import threading
import time
from types import CodeType, FrameType

from raypar.ipc.polling import wait_until
from raypar.protocol.calls import CallId
from raypar.util.sources import Origin, origin_of

INTERRUPT_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
GRACE_SECONDS = 0.05  # For a rank to unwind, or to raise an error of its own.
REPEAT_SECONDS = 0.5  # A `finally` block gets this long; a bare `except` cannot swallow it for ever.
SPARED_SECONDS = 20.0  # For code that does lasting harm if it is cut short.


class Interrupted(KeyboardInterrupt):
    """Raised in user code whose call has failed elsewhere. Ray's own waits let only a KeyboardInterrupt through."""


class Gate:
    """Lets calls start only under the current lease, and interrupts the one that runs.

    Shared by the main thread, which runs calls, and the thread that follows the coordinator's commands.
    """

    def __init__(self, interruptible: CodeType) -> None:
        """Only what runs under a frame of the function `interruptible` is ever interrupted."""
        self.call: CallId | None = None  # The latest that was started.
        self.running = False
        self.interrupted = False
        self.lock = threading.RLock()  # No call starts while it is held.
        self._interruptible = interruptible
        self._changed = threading.Condition(self.lock)
        self._last_allowed = CallId(0, 0)
        self._paused = False
        self._stopping_since: float | None = None
        self._raised_at = 0.0
        signal.signal(INTERRUPT_SIGNAL, self._on_signal)

    def enter(self, call: CallId) -> bool:
        """Start a call, unless its lease is over. All ranks decide alike."""
        with self.lock:
            while self._paused:  # If the coordinator dies before its next command, so does this process.
                self._changed.wait()
            if call.lease != self._last_allowed.lease or call.number > self._last_allowed.number:
                return False
            self.call = call
            self.running = True
            self.interrupted = False
            self._stopping_since = None
            return True

    def leave(self) -> None:
        self.running = False
        if self._stopping_since is not None:  # If `stop` sets it only after this, it will find the call over.
            with self.lock:
                self._changed.notify_all()

    def open(self, lease: int) -> None:
        """Admit all calls of this lease, and no others."""
        self._allow(CallId(lease, sys.maxsize))

    def pause(self) -> None:
        """Hold new calls until the coordinator knows the last that any rank has started."""
        with self.lock:
            self._paused = True

    def limit(self, last: int) -> None:
        """Admit no call of the lease after the one with this number."""
        self._allow(CallId(self._last_allowed.lease, last))

    def stop(self, seconds: float) -> None:
        """Interrupt the running call, if any, and wait up to `seconds` for it to end."""
        with self.lock:
            if self.running and self._stopping_since is None:
                self._stopping_since = time.monotonic()

        def interrupt() -> bool:
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)
            return self._ends_soon()

        if not self._ends_soon() and seconds > GRACE_SECONDS:
            wait_until(interrupt, seconds - GRACE_SECONDS, longest_pause=0)

    def _ends_soon(self) -> bool:
        with self.lock:
            return self._changed.wait_for(lambda: not self.running, GRACE_SECONDS)

    def _allow(self, last: CallId) -> None:
        with self.lock:
            self._last_allowed = last
            self._paused = False
            self._changed.notify_all()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Raise `Interrupted` in the main thread, unless it is in code that must finish first."""
        now = time.monotonic()
        if self._stopping_since is None or (self.interrupted and now - self._raised_at < REPEAT_SECONDS):
            return
        can_wait = now - self._stopping_since < SPARED_SECONDS
        while frame is not None and frame.f_code is not self._interruptible:
            # The abort of the epoch wakes raypar's own waits, and that way they leave their locks in order.
            if origin_of(frame.f_code.co_filename) is Origin.COMM or (can_wait and _must_finish(frame.f_code)):
                return
            frame = frame.f_back
        if frame is not None:
            self.interrupted = True
            self._raised_at = now
            raise Interrupted("raypar stopped this call: it failed on another rank, or was cancelled")


def _must_finish(code: CodeType) -> bool:
    """Whether this code does lasting harm if it is cut short.

    An import may leave its package broken, an optimizer's step half the weights changed, and torch a mode set.
    """
    origin = origin_of(code.co_filename)
    if origin is Origin.TORCH:
        return code.co_name in ("__enter__", "__exit__") or code.co_qualname.startswith("Optimizer.profile_hook_step.")
    return origin is Origin.IMPORT
