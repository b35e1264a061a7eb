"""The result of a call that was submitted without waiting."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

Errand = Callable[[], None]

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
    _setback: Any = None  # If it has failed or was skipped. Later calls on its objects are skipped until that is seen.
    _post: Callable[[Errand], object] | None = None  # Hands work to the main thread, while that waits for this call.

    def __init__(self) -> None:
        super().__init__()
        errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._errands = errands
        self.add_done_callback(lambda _: errands.put(None))

    def cancel(self) -> bool:
        self._cancelled_at = self._cancelled_at or next_moment()
        return super().cancel()

    def running(self) -> bool:
        return self._started and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        outcome = self._outcome(timeout)
        return outcome.value() if isinstance(outcome, Delivery) else outcome

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self._setback is not None:
            self._setback.seen_at = min(self._setback.seen_at, next_moment())
        return error

    def refs(self, timeout: float | None = None) -> list[Any]:
        """Wait for the call, and return a Ray object ref for each answering rank's result, unjoined.

        Large results go from the ranks to Ray's object store, and never through this process.
        """
        return self._delivery(timeout).refs()

    def _delivery(self, timeout: float | None = None) -> Delivery:
        delivery: Delivery = self._outcome(timeout)
        return delivery

    def _outcome(self, timeout: float | None) -> Any:
        """Wait for the call, and return what the future holds. That counts as having seen its error."""
        self.exception(self._attend(timeout))
        return super().result()

    def _attend(self, timeout: float | None) -> float | None:
        """In the main thread, wait for the call and run its errands. Returns what is left of `timeout`."""
        if self.done() or not _is_main_thread():
            return timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._post = self._errands.put
            while errand := self._errands.get(timeout=deadline and max(0.0, deadline - time.monotonic())):
                errand()
        except queue.Empty:
            pass
        finally:
            self._post = None
        return 0

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait().__await__()

    async def _wait(self) -> Any:
        if not self.done():
            await self._ended()
        if self.cancelled():
            raise asyncio.CancelledError
        outcome = self._outcome(None)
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
            self._post = loop.call_soon_threadsafe if _is_main_thread() else None
            await ended.wait()
        finally:
            self._post = None
            self.cancel()


running_future: contextvars.ContextVar[Future] = contextvars.ContextVar("running_future")


def in_main_thread(work: Errand) -> bool:
    """Run `work` where `input()` and Ctrl-C work, and raise what it raises. False if that thread is not waiting."""
    if _is_main_thread():
        work()
        return True
    if (future := running_future.get(None)) is None or (post := future._post) is None:
        return False
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def errand() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

    post(errand)
    while not concurrent.futures.wait([outcome], 0.05).done:
        if future._post is None and not outcome.done():  # The main thread has stopped waiting.
            outcome.cancel()
            return False
    outcome.result()
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
