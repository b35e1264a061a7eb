"""Importing a slow library quickly."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Importing torch makes a great many objects and no garbage.

    Not scanning them takes a sixth off its time, and makes every later collection quick. Nothing that exists by the end
    is ever collected, so this is only for a process of raypar's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
