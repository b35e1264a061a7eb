"""Running a script or module on a rank, as `python` would."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


def run_script(target: str, is_module: bool, args: Sequence[str]) -> None:
    sys.argv = [target, *args]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(target)))
    _note_hard_exits()
    threads = set(threading.enumerate())
    handlers = _collect_exit_handlers()
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    # The process is about to be killed. Do first what Python does at exit, which flushes files and ends uploads.
    for thread in set(threading.enumerate()) - threads:
        # Their idle threads would never end by themselves.
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):
            thread.join()
    for handler in reversed(handlers):
        handler()
    gc.collect()


def _collect_exit_handlers() -> list[Callable[[], object]]:
    """Take over the handlers that the script registers itself. Those of libraries may belong to the process."""
    handlers: list[Callable[[], object]] = []
    register = atexit.register

    def collect(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in ("torch", "ray", "weakref"):
            return register(function, *args, **kwargs)
        handlers.append(functools.partial(function, *args, **kwargs))
        return function

    atexit.register = collect
    return handlers


def _note_hard_exits() -> None:
    """Ray does not report a worker's exit status, so leave it in the output, which is read after a death."""
    hard_exit = os._exit
    pid = os.getpid()

    def noted_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            os.write(2, f"raypar: os._exit with status {status}\n".encode())
        hard_exit(status)

    os._exit = noted_exit
