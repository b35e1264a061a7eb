"""The queue that puts the calls of one process's threads and tasks in one order."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import math
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, InvalidStateError
from typing import Any, NamedTuple

from raypar.errors import CallSkipped, UsageError
from raypar.ipc.polling import wait_until
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Task
from raypar.rpc import actors
from raypar.world.coordinator_client import TICK_SECONDS, Tick, no_tick
from raypar.world.dispatch.job import Alike, Job
from raypar.world.dispatch.skips import Setback, Skips
from raypar.world.dispatch.transactions import CallerTransactions
from raypar.world.future import Future, next_moment, running_future


class _Queued(NamedTuple):
    """A submitted job, with who submitted it and when."""

    job: Job
    future: Future
    author: Hashable
    submitted: int
    context: contextvars.Context  # A notebook knows from it which cell the output belongs to.


class Dispatcher:
    """Runs one call at a time, so that no rank starts a call before the last has succeeded on all.

    A blocking call that finds nothing else to wait for runs in its own thread. The rest run in a background thread.
    Locks are taken only by `with`, which Ctrl-C cannot leave half done.
    """

    def __init__(self, transactions: CallerTransactions) -> None:
        self._transactions = transactions
        self._queue: deque[_Queued] = deque()
        self._skips = Skips()
        self._turn = threading.RLock()  # Held for a call and its future's callbacks, which may make calls themselves.
        self._calling = threading.Lock()  # Held for the call alone.
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_do_chores, args=(self._chores,), name="raypar-calls", daemon=True)
        self._thread.start()
        weakref.finalize(self, self._chores.put, None).atexit = False

    def run(self, job: Job) -> Any:
        """Run a call after all that are queued, and return its result."""
        if self._calling.locked() and self._turn._is_owned():  # type: ignore[attr-defined]
            raise UsageError("A world cannot be called from a signal handler or finalizer while it is calling.")
        if threading.get_ident() == self._thread.ident:  # A future's callback is making this call.
            self._run_queued()
        elif self._queue or self._calling.locked() or self._skips:
            return self._run_through_queue(job)
        with self._turn:
            return self._perform(job, no_tick)

    def submit(self, job: Job) -> Future:
        """Queue a call, and return its future. Takes no lock, so a finalizer may call it."""
        future = Future()
        self._enqueue(job, future)
        return future

    def resize(self, layout: Geometry) -> None:
        """Resize the world after the calls that are queued. Later ones wait for it."""
        self.run(Job("resize", Alike(Task("resize", "", None))))
        with self._turn, self._calling:
            self._transactions.resize(layout)

    def last_queued(self) -> Job | None:
        try:
            return self._queue[-1].job
        except IndexError:
            return None

    def later(self, chore: Callable[[], None]) -> None:
        """Have the background thread do something that a finalizer must not."""
        self._chores.put(chore)

    def _perform(self, job: Job, tick: Tick) -> Any:
        """Run a job, once the futures and refs among its arguments are ready."""

        def has_arguments() -> bool:
            tick()
            return len(actors.ready(job.refs, TICK_SECONDS, fetch=False)) == len(job.refs)

        with self._calling:
            for future in job.futures:
                _wait_for_argument(job, future, tick)
            if job.refs:
                wait_until(has_arguments, math.inf, longest_pause=0)  # Ray fails a ref whose task or owner dies.
            return self._transactions.run(job, tick)

    def _enqueue(self, job: Job, future: Future) -> None:
        self._queue.append(_Queued(job, future, _author(), next_moment(), contextvars.copy_context()))
        self._chores.put(self._run_queued)

    def _run_through_queue(self, job: Job) -> Any:
        future = Future()
        try:
            self._enqueue(job, future)
            return future.result()
        except BaseException:
            future.cancel()
            raise

    def _run_queued(self) -> None:
        """In the background thread, run the queued jobs in turn."""
        while (idle_at := next_moment()) and self._queue:
            with self._turn:
                queued = self._queue.popleft()
                with contextlib.suppress(InvalidStateError):  # It has been cancelled meanwhile.
                    self._resolve(queued)
                if queued.future.cancelled():
                    setback = Setback(queued.job.name, CancelledError(), queued.future._cancelled_at)
                    self._skips.add(queued.author, queued.job.objects, setback)
                    queued.future.set_running_or_notify_cancel()
        self._skips.forget_seen(idle_at)

    def _resolve(self, queued: _Queued) -> None:
        """Run or skip one queued job, and settle its future."""
        job = queued.job
        future = queued.future

        def raise_if_cancelled() -> None:
            if future.cancelled():
                raise CancelledError

        if reason := self._skips.reason_to_skip(queued.author, job.objects, queued.submitted):
            future._setback = reason
            future.set_exception(_skipped(job, reason))
            return
        try:
            raise_if_cancelled()
            future._started = True
            queued.context.run(running_future.set, future)
            value = queued.context.run(self._perform, job, raise_if_cancelled)
        except BaseException as error:
            if not future.cancelled():
                future._setback = Setback(job.name, error)
                self._skips.add(queued.author, job.objects, future._setback)
            future.set_exception(error)
        else:
            future.set_result(value)


def _wait_for_argument(job: Job, future: Future, tick: Tick) -> None:
    """Wait for a future that is an argument of `job`, and raise if it has failed.

    Its call was submitted earlier, and watches for its own world's failures.
    """

    def has_ended() -> bool:
        tick()
        return future.done() or bool(concurrent.futures.wait([future], TICK_SECONDS).done)

    wait_until(has_ended, math.inf, longest_pause=0)
    # The base class's method does not count as the program having seen the error.
    if error := CancelledError() if future.cancelled() else concurrent.futures.Future.exception(future):
        what = "was cancelled" if future.cancelled() else "failed"
        raise CallSkipped(f"{job.name} did not run, because the call whose future is its argument {what}.") from error


def _skipped(job: Job, reason: Setback) -> CallSkipped:
    what = "was cancelled" if isinstance(reason.error, CancelledError) else "failed"
    error = CallSkipped(f"{job.name} did not run, because {reason.name}, queued before it on the same object, {what}.")
    error.__cause__ = reason.error
    return error


def _do_chores(chores: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while chore := chores.get():
        chore()
        del chore  # It holds the dispatcher, which must be free to go.


def _author() -> Hashable:
    """Identify who is making a call: the asyncio task, or else the thread."""
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()
