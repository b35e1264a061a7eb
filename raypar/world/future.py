"""The result of a call that was submitted without waiting."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Generator
from typing import Any


class Future(concurrent.futures.Future[Any]):
    """A standard future that can also be awaited, and whose `cancel()` stops the call even while it runs."""

    _started = False  # The base class's state stays "pending", since it refuses to cancel anything else.

    def running(self) -> bool:
        return self._started and not self.done()

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()
