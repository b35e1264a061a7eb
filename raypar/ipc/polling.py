"""Waiting for something that gives no signal, by looking again and again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator


def wait_until(ready: Callable[[], object], seconds: float, longest_pause: float = 0.02, slack: float = 0.25) -> bool:
    """Call `ready` until it returns something true, and return False if `seconds` pass first.

    Where `seconds` is infinite, `ready` must watch for a failure and raise. Each pause is the time waited so far times
    `slack`, so a short wait ends promptly and a long one costs little.
    """
    pauses = _pauses(time.monotonic(), seconds, longest_pause, slack)
    while not ready():
        if (pause := next(pauses, None)) is None:
            return False
        time.sleep(pause)
    return True


async def wait_until_async(ready: Callable[[], Awaitable[object]], seconds: float, longest_pause: float) -> bool:
    """`wait_until`, for asyncio."""
    pauses = _pauses(time.monotonic(), seconds, longest_pause, slack=0.5)
    while not await ready():
        if (pause := next(pauses, None)) is None:
            return False
        await asyncio.sleep(pause)
    return True


def _pauses(began: float, seconds: float, longest: float, slack: float) -> Iterator[float]:
    while (waited := time.monotonic() - began) < seconds:
        yield min(waited * slack, longest, seconds - waited)
