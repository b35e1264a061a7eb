"""Running a script or module on a rank, as `python` would."""

from __future__ import annotations

import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

from raypar import patches
from raypar.cluster import exit_handlers
from raypar.cluster.unused_axes import noticing_unused_axes


def run_script(target: str, is_module: bool, args: Sequence[str]) -> None:
    """Run a file or a module as `__main__`, with these arguments."""
    sys.argv = [target, *args]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(target)))
    _note_hard_exits()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        with noticing_unused_axes():
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as stop:
        # A failure would stop the other ranks, which after SIGTERM may still be saving.
        if stop.code not in (None, 0) and not exit_handlers.terminating.is_set():
            raise
    except Exception:
        if not exit_handlers.terminating.is_set():
            raise
        traceback.print_exc()
    exit_handlers.run_exit_handlers(None)  # Here there is no bound, so that an upload can end.


def _exit_on_signal(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def _note_hard_exits() -> None:
    """Have `os._exit` write its status to standard error.

    Ray does not report a worker's exit status, so leave it in the output, which is read after a death.
    """
    hard_exit: Callable[[int], NoReturn] = patches.original("os:_exit")
    pid = os.getpid()

    def noted_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            os.write(2, f"raypar: os._exit with status {status}\n".encode())
        hard_exit(status)

    patches.wrap("os:_exit", lambda original: noted_exit)
