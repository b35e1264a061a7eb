"""Telling a person how a launch is going."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from raypar.util.tracebacks import current_shell

Tell = Callable[[str], None]


def is_watched() -> bool:
    """Whether a person sees this process's standard error."""
    return sys.stderr is not None and (current_shell() is not None or sys.stderr.isatty())


@contextlib.contextmanager
def progress(title: str) -> Iterator[Tell | None]:
    """One line that is written over, in a notebook or a terminal. Elsewhere there is nobody to tell."""
    if not is_watched():
        yield None
        return
    began = time.monotonic()
    shown = ""
    stream = sys.stdout if current_shell() else sys.stderr  # A notebook paints standard error red.

    def tell(stage: str) -> None:
        nonlocal shown
        if (line := f"{title}: {stage} ({time.monotonic() - began:.0f} s)") != shown:
            print(f"\r{line.ljust(len(shown))}", end="", file=stream, flush=True)
            shown = line

    try:
        yield tell
    except BaseException:
        tell("stopped")
        raise
    else:
        tell("ready")
    finally:
        print(file=stream, flush=True)
