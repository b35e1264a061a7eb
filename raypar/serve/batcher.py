"""`@batch`: running the requests that are waiting as one call."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, overload

from raypar.errors import UsageError
from raypar.rank.marks import name_of, split
from raypar.rows.columns import Rows
from raypar.serve.host import LOST

F = TypeVar("F", bound=Callable[..., Any])
ATTRIBUTE = "__raypar_batch__"


class BatchLimits(NamedTuple):
    """The most requests in a batch, and how long the first of them waits for more."""

    size: int
    seconds: float


@overload
def batch(fn: F, /) -> F: ...
@overload
def batch(*, max_batch_size: int = ..., batch_wait_timeout_s: float = ..., empty: str = ...) -> Callable[[F], F]: ...
def batch(
    fn: Any = None, /, *, max_batch_size: int = 16, batch_wait_timeout_s: float = 0.0, empty: str = "skip"
) -> Any:
    """Mark a method of a deployment: each argument is a list with one value per request, and so is the result.

    A batch is shared over dp. One that fails is tried again request by request, so the method must be safe to repeat.

    Args:
        max_batch_size: The most requests in a batch, over all dp replicas.
        batch_wait_timeout_s: How long to wait for more. With 0, a batch is what came while the last one ran.
        empty: "call" calls a dp replica that has no requests too, as collectives over dp or ep need.
    """
    if not isinstance(max_batch_size, int) or max_batch_size < 1 or not 0 <= batch_wait_timeout_s < math.inf:
        raise UsageError("batch needs a max_batch_size of 1 or more, and a batch_wait_timeout_s of 0 or more.")

    def decorate(method: F) -> F:
        parameters = list(inspect.signature(method).parameters.values())[1:]
        named = all(
            parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) for parameter in parameters
        )
        if not parameters or not named or inspect.isgeneratorfunction(inspect.unwrap(method)):
            raise UsageError(f"{name_of(method)} cannot be batched: it must take named arguments, and return a list.")
        marked = split(*(parameter.name for parameter in parameters), empty=empty)(method)
        setattr(marked, ATTRIBUTE, BatchLimits(max_batch_size, batch_wait_timeout_s))
        return marked

    return decorate if fn is None else decorate(fn)


class _WaitingRequest(NamedTuple):
    arguments: dict[str, Any]
    answer: asyncio.Future[Any]


class Batcher:
    """Collects the requests for one method, and gives each its own element of the call's result."""

    def __init__(self, call: Callable[..., Awaitable[Any]], limits: BatchLimits) -> None:
        self._call = call
        self._limits = limits
        self._waiting: deque[_WaitingRequest] = deque()
        self._full = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, arguments: dict[str, Any]) -> Any:
        request = _WaitingRequest(arguments, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if len(self._waiting) >= self._limits.size:
            self._full.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await request.answer

    async def _work(self) -> None:
        while self._waiting:
            if self._limits.seconds and len(self._waiting) < self._limits.size:
                self._full.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._full.wait(), self._limits.seconds)
            await self._run([self._waiting.popleft() for _ in range(min(self._limits.size, len(self._waiting)))])

    async def _run(self, requests: list[_WaitingRequest]) -> None:
        """Run one batch. The call is stopped if all its clients have gone."""
        if not (requests := [request for request in requests if not request.answer.done()]):
            return
        running = asyncio.create_task(self._results(requests))
        abandoned = asyncio.gather(*(request.answer for request in requests), return_exceptions=True)
        await asyncio.wait([running, abandoned], return_when=asyncio.FIRST_COMPLETED)
        if running.cancel() or running.cancelled():  # Every client has gone.
            return
        error = running.exception()
        for index, waiting in enumerate(requests):
            if error is not None and len(requests) > 1 and not isinstance(error, LOST):
                await self._run([waiting])
            elif not waiting.answer.done():
                waiting.answer.set_exception(error) if error else waiting.answer.set_result(running.result()[index])

    async def _results(self, requests: list[_WaitingRequest]) -> Any:
        results = await self._call(
            **{name: Rows(request.arguments[name] for request in requests) for name in requests[0].arguments}
        )
        if not (isinstance(results, list) or getattr(results, "ndim", 0) > 0) or len(results) != len(requests):
            raise UsageError(
                f"A batched method must return a list or tensor of one result for each of its {len(requests)} requests."
            )
        # A row of a tensor would take the whole batch with it to its client.
        return [result.clone() for result in results] if hasattr(results, "clone") else results
