"""The queue that puts the calls of one process's threads and tasks in one order."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from dataclasses import dataclass
from typing import Any

import ray

from raypar.errors import CallSkipped, UsageError
from raypar.protocol.calls import Reply, Task
from raypar.world.dispatch.runner import Courier, Flight
from raypar.world.display.echo import Sink
from raypar.world.future import Future


@dataclass(eq=False, slots=True)
class Call:
    name: str
    tasks: Sequence[Task]
    collect: Callable[[list[Reply]], Any]
    objects: frozenset[str] = frozenset()  # The spawned objects that it uses.
    refs: Sequence[Any] = ()  # Object refs that must be ready first.
    sink: Sink | None = None  # For its output, in place of this process's own.
    context: contextvars.Context | None = None  # A notebook knows from it which cell the output belongs to.
    author: object = None
    flight: Flight | None = None  # If it was sent before it was queued.
    future: Future | None = None  # Once it is queued.
    skip_for: tuple[str, BaseException] | None = None


class Dispatcher:
    """Runs one call at a time, so that no rank starts a call before the last has succeeded on all.

    A blocking call that finds the queue empty runs in its own thread. The rest run in a background thread.
    """

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._calls: deque[Call] = deque()
        self._running = threading.RLock()
        self._current: Call | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name="raypar-calls", daemon=True)
        self._thread.start()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False

    def submit(self, call: Call, seconds: float = 0.0) -> Future:
        """For `seconds`, a call that finds the queue empty is run from here. Changing threads costs more than it."""
        call.author = _author()
        if seconds and not self._calls and not call.refs and self._running.acquire(blocking=False):
            try:
                if self._current is None and self._courier.is_connected():
                    sent = self._courier.send_off(call.tasks, seconds)
                    if isinstance(sent, list):
                        (future := Future()).set_result(call.collect(sent))
                        return future
                    call.flight = sent
                    return self.enqueue(call)
            finally:
                self._running.release()
        return self.enqueue(call)

    def enqueue(self, call: Call) -> Future:
        """Takes no lock, so a finalizer may call it."""
        future = call.future = Future()
        call.context = contextvars.copy_context()
        (self._calls.appendleft if call.flight else self._calls.append)(call)
        self._jobs.put(self._drain)
        return future

    def later(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def run(self, call: Call) -> Any:
        if threading.get_ident() == self._thread.ident:  # A future's callback is making a call.
            self._drain()
        try:
            if not self._calls and self._running.acquire(blocking=False):
                if self._current is not None:
                    raise UsageError("A world cannot be called from a signal handler or finalizer while it is calling.")
                return self._perform(call)
        finally:
            if self._running._is_owned():  # type: ignore[attr-defined]  # So Ctrl-C cannot leave it locked.
                self._running.release()
        try:
            return self.submit(call).result()
        except BaseException:
            if call.future:
                call.future.cancel()
            raise

    def _drain(self) -> None:
        with self._running:
            while self._calls:
                call = self._calls.popleft()
                assert call.future is not None and call.context is not None
                with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                    try:
                        value = call.context.run(self._perform, call)
                    except BaseException as error:
                        call.future.set_exception(error)
                    else:
                        call.future.set_result(value)
                if call.future.cancelled():
                    call.future.set_running_or_notify_cancel()

    def _perform(self, call: Call) -> Any:
        def tick() -> None:
            if call.future and call.future.cancelled():
                raise CancelledError

        if call.flight is None:
            tick()
        if call.skip_for is not None:
            name, cause = call.skip_for
            message = f"{call.name} did not run, because {name}, queued before it on the same object, failed."
            raise CallSkipped(message) from cause
        self._current = call
        if call.future:
            call.future._started = True
        try:
            while (
                call.refs and ray.wait(list(call.refs), num_returns=len(call.refs), timeout=0.05, fetch_local=False)[1]
            ):
                tick()
            return call.collect(self._courier.deliver(call.tasks, tick, call.sink, call.flight))
        except BaseException as error:
            author = call.author or _author()
            for later in list(self._calls):
                if later.author is author and later.objects & call.objects:
                    later.skip_for = later.skip_for or (call.name, error)
            raise
        finally:
            self._current = None


def _work(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It holds the dispatcher, which must be free to go.


def _author() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()
