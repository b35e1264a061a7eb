"""The running batch: requests join and leave it between tokens."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from raypar.serve.host import LOST, Host
from raypar.serve.web import queue_full
from raypar.serve.worker import Turn

PROMPT_TOKENS = 2048  # In one step of one dp replica, unless a single prompt has more. Others' tokens wait for them.


@dataclass(eq=False)
class Job:
    tokens: list[int]  # The prompt, and then all that has been generated.
    sampling: dict[str, Any]
    take: Callable[[int], bool]  # Is given each token once, and says whether it wants another.
    fail: Callable[[Exception], None]
    wanted: bool = True
    key: int = 0


class Engine:
    """All that a request has been sent is kept here, so after a failure the ranks can go on from just there."""

    def __init__(self, host: Host, batch_size: int, queue_size: int) -> None:
        self._host = host
        self._batch_size = batch_size
        self._running: list[list[Job]] = [[] for _ in range(host.world.layout.dp)]
        self.room = batch_size * len(self._running) + queue_size
        self._waiting: deque[Job] = deque()
        self._keys = itertools.count()
        self._worker: asyncio.Task[None] | None = None

    def add(self, jobs: Sequence[Job]) -> None:
        if sum(job.wanted for each in (self._waiting, *self._running) for job in each) + len(jobs) > self.room:
            raise queue_full()
        for job in jobs:
            job.key = next(self._keys)
        self._waiting += jobs
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting or any(self._running):  # The last step has no jobs, and frees their memory.
            self._running = [[job for job in each if job.wanted] for each in self._running]
            try:
                await self._step(self._running, self._admit())
            except Exception as error:
                suspects = [job for each in self._running for job in each]
                self._running = [[] for _ in self._running]
                await self._recover(suspects, error)

    def _admit(self) -> set[Job]:
        joining = set[Job]()
        read = [0] * len(self._running)
        while self._waiting:
            job = self._waiting[0]
            (replica, batch) = min(enumerate(self._running), key=lambda each: len(each[1]))
            if job.wanted:
                if len(batch) >= self._batch_size or 0 < read[replica] > PROMPT_TOKENS - len(job.tokens):
                    break
                read[replica] += len(job.tokens)
                batch.append(job)
                joining.add(job)
            self._waiting.popleft()
        return joining

    async def _step(self, batches: list[list[Job]], joining: set[Job]) -> None:
        turns = [
            Turn([job.key for job in each], {job.key: (job.tokens, job.sampling) for job in each if job in joining})
            for each in batches
        ]
        for batch, tokens in zip(batches, await self._host.call("step", turns), strict=True):
            for job in (each for each in batch if each.wanted):
                job.tokens.append(tokens[job.key])
                job.wanted = job.take(tokens[job.key])
                self._host.meters.tokens["generated"] += 1

    async def _recover(self, suspects: list[Job], error: Exception) -> None:
        """Give each a step alone. Those that pass it join the batch again."""
        for job in (each for each in suspects if each.wanted):
            try:
                if len(suspects) == 1 or isinstance(error, LOST):
                    raise error
                await self._step([[job], *self._running[1:]], {job})
            except Exception as own:
                job.wanted = False
                job.fail(own)
        self._waiting.extendleft(reversed(suspects))
