"""Keeping Ctrl-C from being lost. Python prints and discards a KeyboardInterrupt that lands in a finalizer."""

from __future__ import annotations

import _thread
import functools
import signal
import sys
import threading
import time

DELAY_SECONDS = 0.005  # For the main thread to leave the finalizer.


@functools.cache
def redeliver_lost_interrupts() -> None:
    """From now on, such an interrupt is sent again. Other unraisable errors go to the hook that was there before."""
    previous = sys.unraisablehook

    def hook(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            # Thread.start would wait for the new thread, and the interrupt could land in this hook too.
            _thread.start_new_thread(_interrupt, (threading.get_ident(),))
        else:
            previous(unraisable)

    sys.unraisablehook = hook


def _interrupt(thread: int) -> None:
    time.sleep(DELAY_SECONDS)
    signal.pthread_kill(thread, signal.SIGINT)
