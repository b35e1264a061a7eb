"""What Python does as it exits. Ray kills an actor without any of it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import signal
import sys
import threading

import ray

_PR_SET_PDEATHSIG = 1

terminating = threading.Event()  # Set when `raypar run` has passed SIGTERM on to this rank.


def end_with_raylet() -> None:
    """Have the kernel kill this process when its raylet dies.

    When a whole Ray is killed, as by a notebook's restart, its actors would otherwise keep their GPUs for a minute.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def run_exit_handlers(seconds: float | None) -> None:
    """Wait up to `seconds` for the program's threads, and then call what it has registered with `atexit`."""
    joiner = threading.Thread(target=_join_threads, name="raypar-exit", daemon=True)
    joiner.start()
    joiner.join(seconds)
    atexit.unregister(ray.shutdown)  # This rank has yet to reply.
    atexit._run_exitfuncs()


def flush_files(close: bool = False) -> None:
    """Flush every open file of the program's, and perhaps close it.

    Outer layers go first, so that a compressed file gets its text, and then its end.
    """
    kept = {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}
    kinds = {kind for kind in set(map(type, gc.get_objects())) if issubclass(kind, io.IOBase)}
    files = [
        candidate
        for candidate in gc.get_objects()
        if type(candidate) in kinds and not isinstance(candidate, io.RawIOBase)
    ]
    for file in sorted(
        files, key=lambda stream: (not isinstance(stream, io.TextIOBase), type(stream).__module__ == "_io")
    ):
        with contextlib.suppress(Exception):  # It may be closed already, or half built.
            if file.writable() and file not in kept and file.fileno() > 2:
                file.close() if close else file.flush()


def _join_threads() -> None:
    for stop_pools in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pools()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join()
