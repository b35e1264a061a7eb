"""The result of a call that was submitted without waiting."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

next_moment = itertools.count(1).__next__  # Puts this process's submissions, cancellations and failures in one order.


class Delivery(NamedTuple):
    """What a submitted call's future holds."""

    value: Callable[[], Any]
    refs: Callable[[], list[Any]]
    is_remote: bool  # Whether `value` has to fetch from the object store.
    combine: Callable[[list[Any]], Any]  # Makes the value from those of the refs.


class Future(concurrent.futures.Future[Any]):
    """A standard future that can also be awaited, and whose `cancel()` stops the call even while it runs.

    As an argument of a call, in any world, it stands for its result, which goes straight from ranks to ranks.
    """

    _started = False  # The base class's state stays "pending", since it refuses to cancel anything else.
    _cancelled_at = 0

    def cancel(self) -> bool:
        self._cancelled_at = self._cancelled_at or next_moment()
        return super().cancel()

    def running(self) -> bool:
        return self._started and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        outcome = super().result(timeout)
        return outcome.value() if isinstance(outcome, Delivery) else outcome

    def refs(self, timeout: float | None = None) -> list[Any]:
        """Wait for the call, and return a Ray object ref for each answering rank's result, unjoined.

        Large results go from the ranks to Ray's object store, and never through this process.
        """
        return self._delivery(timeout).refs()

    def _delivery(self, timeout: float | None = None) -> Delivery:
        delivery: Delivery = super().result(timeout)
        return delivery

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait().__await__()

    async def _wait(self) -> Any:
        if not self.done():
            await self._ended()
        if self.cancelled():
            raise asyncio.CancelledError
        outcome = super().result()
        if not isinstance(outcome, Delivery):
            return outcome
        return await asyncio.to_thread(outcome.value) if outcome.is_remote else outcome.value()

    async def _ended(self) -> None:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def tell(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(tell)
        try:
            await ended.wait()
        finally:
            self.cancel()
