"""Importing a slow library quickly, and acting on one only if the program imports it."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turn the garbage collector off for a block of imports.

    Importing torch makes a great many objects and no garbage. Not scanning them takes a sixth off its time, and makes
    every later collection quick. Nothing that exists by the end is ever collected, so this is only for a process of
    raypar's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
