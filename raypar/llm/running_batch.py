"""The running batch, as the caller sees it: requests join and leave it between turns, and outlive the ranks."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from raypar.errors import RankDied, RayparError, WorldClosed
from raypar.llm.completion import Completion
from raypar.llm.errors import BadRequest
from raypar.llm.routing import PrefixRouter
from raypar.llm.turns import DISPLACED, Turn, TurnResult
from raypar.world.handle import Handle

if TYPE_CHECKING:
    from raypar.nn.inference.adapter_mix import Adapter

TURN_SECONDS = 0.2  # A new request, and any other call of the world, waits for about this long.
STREAM_SECONDS = 0.02  # The same while somebody reads the tokens as they come.
GRAMMAR_THREADS = 4
MASK_WAIT_SECONDS = 0.02


class RunningBatch:
    """Gives the engine on the ranks one turn after another, from a thread that lasts as long as there are requests."""

    def __init__(self, worker: Handle, batch_size: int) -> None:
        self.adapters: dict[str, Adapter] = {}  # By name, those that new requests may use.
        self.on_error: Callable[[RayparError], RayparError] = lambda error: error  # Says what the requests are told.
        self.version = 0  # How often the ranks have found other weights.
        self._worker = worker
        self._batch_size = batch_size
        self._lock = threading.Lock()
        self._is_working = False
        self._waiting: deque[Completion] = deque()
        self._running: list[list[Completion]] = []  # For each dp replica.
        self._router = PrefixRouter(0)
        self._keys = itertools.count()
        self._driver = uuid.uuid4().hex
        self._turn = 0
        self._weights: int | None = None
        self._known: set[Completion] = set()  # To the ranks.
        self._known_adapters: list[set[str]] = []
        self._lost: set[Completion] = set()  # They were running when a rank died, and have had no token since.
        self._grammar_threads = concurrent.futures.ThreadPoolExecutor(GRAMMAR_THREADS)
        self._allowed: dict[Completion, concurrent.futures.Future[bytes]] = {}  # The mask for each one's next token.
        self._due = 0.0  # Until when a turn waits for those.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the adapters, and none of the requests."""
        return RunningBatch, (self._worker, self._batch_size), {"adapters": dict(self.adapters)}

    def add(self, completions: Sequence[Completion]) -> None:
        """Queue these, from any thread."""
        with self._lock:
            for completion in completions:
                completion.key = next(self._keys)
            self._waiting += completions
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, name="raypar-llm", daemon=True).start()

    def _work(self) -> None:
        while self._has_work():  # The last turn has no requests, and frees their pages.
            self._follow_layout()
            self._leave()
            self._admit()
            running = [completion for batch in self._running for completion in batch]
            self._lost.intersection_update(running)
            try:
                if not self._take_turn(self._running):
                    if self._lost:
                        raise _KillsRanks()
                    self._lost.update(running)
            except Exception as error:
                self._running = [[] for _ in self._running]
                self._recover(running, error)

    def _has_work(self) -> bool:
        with self._lock:
            self._is_working = bool(self._waiting or any(self._running))
            return self._is_working

    def _follow_layout(self) -> None:
        """Share the requests out anew if dp has changed, since the ranks have then lost them."""
        if len(self._running) != (replicas := self._worker._raypar_object.shape_now().layout.dp):
            self._waiting.extendleft(reversed([completion for batch in self._running for completion in batch]))
            self._running = [[] for _ in range(replicas)]
            self._router = PrefixRouter(replicas)
            self._turn, self._known, self._known_adapters = 0, set(), []

    def _leave(self) -> None:
        for replica, batch in enumerate(self._running):
            for ended in (completion for completion in batch if not completion.wanted):
                self._router.note(replica, ended.prompt + ended.tokens, _adapter_key(ended))
            batch[:] = [completion for completion in batch if completion.wanted]

    def _admit(self) -> None:
        """Move waiting requests to the replicas, as far as those have room."""
        while self._waiting and min(loads := list(map(len, self._running))) < self._batch_size:
            if (completion := self._waiting.popleft()).wanted:
                replica = self._router.choose(completion.prompt, _adapter_key(completion), loads, self._batch_size)
                self._router.note(replica, completion.prompt, _adapter_key(completion))
                self._running[replica].append(completion)

    def _take_turn(self, batches: list[list[Completion]], seconds: float = TURN_SECONDS) -> bool:
        """Have the ranks go on with these. Returns False if a rank has been replaced, so that no step has run."""
        allowed = self._masks([completion for batch in batches for completion in batch])
        batches = [
            [
                completion
                for completion in batch
                if completion.wanted and (completion in allowed or not completion.is_guided)
            ]
            for batch in batches
        ]
        running = [completion for batch in batches for completion in batch]
        if any(completion.needs_each_token for completion in running):
            seconds = 0.0
        elif any(completion.is_streamed for completion in running):
            seconds = min(seconds, STREAM_SECONDS)
        number, known, known_adapters = self._turn, self._known, self._known_adapters or [set() for _ in batches]
        self._turn, self._known, self._known_adapters = 0, set(), []  # Unless this turn succeeds.
        loaded = {adapter.key for adapter in list(self.adapters.values())}
        turns = [
            Turn(
                self._driver,
                number,
                len(batches),
                seconds,
                [completion.key for completion in batch],
                {
                    completion.key: completion.arguments() | {"adapter": _adapter_key(completion)}
                    for completion in batch
                    if completion not in known
                },
                {completion.key: allowed.get(completion) for completion in batch if completion.needs_each_token},
                dict.fromkeys(held & loaded)
                | {
                    adapter.key: None if adapter.key in held else adapter
                    for completion in batch
                    if (adapter := completion.adapter)
                },
            )
            for batch, held in zip(batches, known_adapters, strict=True)
        ]
        try:
            results = self._worker.turn(turns)
        except RayparError as error:
            raise self.on_error(error) from error.__cause__
        if None in results or DISPLACED in results:
            return None not in results
        self._turn, self._known, self._known_adapters = number + 1, set(running), [set(turn.adapters) for turn in turns]
        self._hand_out(batches, results)
        return True

    def _hand_out(self, batches: list[list[Completion]], results: Sequence[TurnResult]) -> None:
        """Give each request its new tokens, with the version of the weights that made them."""
        weights = next((result.weights for result in results if result.weights is not None), self._weights)
        self.version += self._weights not in (None, weights)
        self._weights = weights
        for batch, (answers, refused, _, version) in zip(batches, results, strict=True):
            for completion in (completion for completion in batch if completion.wanted):
                try:
                    if completion.key in refused:
                        raise BadRequest(refused[completion.key])
                    made = len(completion.tokens)
                    if completion.key in answers:
                        completion.take(answers[completion.key], self.version if version is None else version)
                    if len(completion.tokens) > made:
                        self._lost.discard(completion)
                        self._allowed.pop(completion, None)
                except Exception as error:
                    completion.fail(error)

    def _masks(self, completions: list[Completion]) -> dict[Completion, bytes]:
        """Return the grammars' token masks that are ready soon. A request whose grammar is slow sits turns out."""
        self._allowed = {completion: mask for completion, mask in self._allowed.items() if completion.wanted}
        for completion in completions:
            if completion.wanted and completion.is_guided and completion not in self._allowed:
                self._allowed[completion] = self._grammar_threads.submit(completion.allowed)
                self._allowed[completion].add_done_callback(functools.partial(_fail_with_mask, completion))
                self._due = time.monotonic() + MASK_WAIT_SECONDS
        masks = {completion: self._allowed[completion] for completion in completions if completion in self._allowed}
        if masks:
            concurrent.futures.wait(masks.values(), max(0.0, self._due - time.monotonic()))
        if masks and len(masks) == len(completions):  # Nothing else can run, unless another request comes.
            concurrent.futures.wait(masks.values(), MASK_WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        return {completion: mask.result() for completion, mask in masks.items() if mask.done() and not mask.exception()}

    def _recover(self, suspects: list[Completion], error: Exception) -> None:
        """Find which request has failed a turn, by running each alone. Those that get a token join the batch again."""
        self._lost.clear()
        for completion in (suspect for suspect in suspects if suspect.wanted):
            try:
                if isinstance(error, RankDied | WorldClosed) or (
                    len(suspects) == 1 and not isinstance(error, _KillsRanks)
                ):
                    raise error
                made = len(completion.tokens)
                while completion.wanted and len(completion.tokens) == made:
                    self._follow_layout()
                    if not self._take_turn([[completion], *self._running[1:]], 0.0):
                        raise _KillsRanks()
            except Exception as own:
                completion.fail(own)
        self._waiting.extendleft(reversed(suspects))


def _adapter_key(completion: Completion) -> str:
    return completion.adapter.key if completion.adapter else ""


def _fail_with_mask(completion: Completion, mask: concurrent.futures.Future[bytes]) -> None:
    if isinstance(error := mask.exception(), Exception):
        completion.fail(error)


class _KillsRanks(RayparError):
    def __init__(self) -> None:
        super().__init__("A rank died each time that this request ran.")
