"""The running batch, as the replica sees it: requests join and leave it between steps, and outlive the ranks."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raypar.errors import RayparError
from raypar.serve.host import LOST, Host
from raypar.serve.openai.choices import Choice
from raypar.serve.openai.model_worker import StepRequest
from raypar.serve.web import queue_full

GRAMMAR_THREADS = 4
MASK_WAIT_SECONDS = 0.02


class RunningBatch:
    """Steps the engine on the ranks for as long as there are requests.

    Each choice keeps all its tokens, so after a failure the ranks can go on from just there.
    """

    def __init__(self, host: Host, batch_size: int, queue_size: int) -> None:
        self._host = host
        self._batch_size = batch_size
        self._running: list[list[Choice]] = [[] for _ in range(host.world.layout.dp)]
        self.room = batch_size * len(self._running) + queue_size
        self._waiting: deque[Choice] = deque()
        self._keys = itertools.count()
        self._turn = 0
        self._known: set[Choice] = set()  # To the ranks.
        self._lost: set[Choice] = set()  # They were running when a rank died, and have had no token since.
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)
        self._allowed: dict[Choice, asyncio.Future[bytes]] = {}  # The mask for each guided choice's next token.
        self._due = 0.0  # Until when a step waits for those.
        self._worker: asyncio.Task[None] | None = None

    def add(self, choices: Sequence[Choice]) -> None:
        """Queue a request's choices, or refuse them all if there is no room."""
        if (
            sum(choice.wanted for batch in (self._waiting, *self._running) for choice in batch) + len(choices)
            > self.room
        ):
            raise queue_full()
        for choice in choices:
            choice.key = next(self._keys)
        self._waiting += choices
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting or any(self._running):  # The last step has no requests, and frees their pages.
            self._running = [[choice for choice in batch if choice.wanted] for batch in self._running]
            self._follow_layout()
            self._admit()
            running = [choice for batch in self._running for choice in batch]
            self._lost.intersection_update(running)
            try:
                if not await self._step(self._running):
                    if self._lost:
                        raise _KillsRanks()
                    self._lost.update(running)
            except Exception as error:
                self._running = [[] for _ in self._running]
                await self._recover(running, error)

    def _follow_layout(self) -> None:
        """Share the requests out anew if dp has changed, since the ranks have then lost them."""
        if len(self._running) != (replicas := self._host.world.layout.dp):
            self._waiting.extendleft(reversed([choice for batch in self._running for choice in batch]))
            self._running = [[] for _ in range(replicas)]

    def _admit(self) -> None:
        """Move waiting choices to the dp replica with the fewest running."""
        while self._waiting and len(batch := min(self._running, key=len)) < self._batch_size:
            if (choice := self._waiting.popleft()).wanted:
                batch.append(choice)

    async def _step(self, batches: list[list[Choice]]) -> bool:
        """Make one token for each running choice. Returns False if a rank has been replaced, so that no step has run."""
        allowed = await self._masks([choice for batch in batches for choice in batch])
        batches = [
            [choice for choice in batch if choice.wanted and (choice in allowed or not choice.is_guided)]
            for batch in batches
        ]
        number, known = self._turn, self._known
        self._turn, self._known = 0, set()  # Unless this step succeeds.
        running = [choice for batch in batches for choice in batch]
        turns = [
            StepRequest(
                number,
                len(batches),
                [choice.key for choice in batch],
                {choice.key: choice.arguments() for choice in batch if choice not in known},
                {choice.key: allowed[choice] for choice in batch if choice in allowed},
            )
            for batch in batches
        ]
        if None in (results := await self._host.call("step", turns)):
            return False
        self._turn, self._known = number + 1, set(running)
        for batch, (answers, version) in zip(batches, results, strict=True):
            for choice in (choice for choice in batch if choice.wanted and choice.key in answers):
                if made := choice.take(answers[choice.key], version):
                    self._host.meters.tokens["generated"] += made
                    self._lost.discard(choice)
                    self._allowed.pop(choice, None)
        return True

    async def _masks(self, choices: list[Choice]) -> dict[Choice, bytes]:
        """Return the grammars' token masks that are ready soon. A choice whose grammar is slow sits steps out."""
        run = functools.partial(asyncio.get_running_loop().run_in_executor, self._grammar_threads)
        self._allowed = {choice: mask for choice, mask in self._allowed.items() if choice.wanted}
        for choice in choices:
            if choice.wanted and choice.is_guided and choice not in self._allowed:
                self._allowed[choice] = run(choice.allowed)
                self._allowed[choice].add_done_callback(functools.partial(_fail_with_mask, choice))
                self._due = time.monotonic() + MASK_WAIT_SECONDS
        masks = {choice: self._allowed[choice] for choice in choices if choice in self._allowed}
        if masks:
            await asyncio.wait(masks.values(), timeout=max(0.0, self._due - time.monotonic()))
        if masks and len(masks) == len(choices):  # Nothing else can run, unless another request comes.
            await asyncio.wait(masks.values(), timeout=MASK_WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return {choice: mask.result() for choice, mask in masks.items() if mask.done() and not mask.exception()}

    async def _recover(self, suspects: list[Choice], error: Exception) -> None:
        """Find which choice has failed a step, by running each alone. Those that get a token join the batch again."""
        self._lost.clear()
        for choice in (suspect for suspect in suspects if suspect.wanted):
            try:
                if isinstance(error, LOST) or (len(suspects) == 1 and not isinstance(error, _KillsRanks)):
                    raise error
                made = len(choice.tokens)
                while choice.wanted and len(choice.tokens) == made:
                    self._follow_layout()
                    if not await self._step([[choice], *self._running[1:]]):
                        raise _KillsRanks()
            except Exception as own:
                choice.fail(own)
        self._waiting.extendleft(reversed(suspects))


def _fail_with_mask(choice: Choice, mask: asyncio.Future[bytes]) -> None:
    if not mask.cancelled() and isinstance(error := mask.exception(), Exception):
        choice.fail(error)


class _KillsRanks(RayparError):
    def __init__(self) -> None:
        super().__init__("a rank died each time that it ran.")
