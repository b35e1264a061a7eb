"""Which tokens of which requests a step reads. Nothing here computes or sends, and a replica's ranks decide alike."""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypar.nn.inference.pages import PAGE_TOKENS, PageAllocator, key_after, pages_for
from raypar.nn.inference.sampler import SamplingParams

MOST_RUNNING = 256


@dataclass(eq=False)
class Request:
    """One sequence that is being generated."""

    number: int
    tokens: list[int]  # The prompt, and then the answer so far.
    max_total_tokens: int
    reported: int  # The first so many need no more log-probabilities.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stops: Collection[int] = ()
    top: int = 0
    counts: Counter[int] = field(default_factory=Counter)  # Of the answer's tokens.
    read: int = 0  # The first so many are in the cache, or will be after this step.
    is_long: bool = False  # Whether they were read with the rotary embedding for long sequences.
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # Of its full pages.
    slots: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))  # Each token's place in the cache.


class Segment(NamedTuple):
    """Consecutive tokens of one request."""

    request: Request
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def predicting(self) -> range:
        """The positions in this segment whose logits are needed."""
        return range(max(self.start, self.request.reported - 1), min(self.stop, self.request.max_total_tokens - 1))


class Scheduler:
    """Chooses the tokens for each step.

    First come, first served. If the cache is full, the latest request gives up its pages, and is read again later.
    """

    def __init__(self, pages: int | None, prompt_tokens: int, longest_short: float = math.inf) -> None:
        """With no `pages` there is no cache, and each step reads whole sequences. See `rotary` for `longest_short`."""
        self._pages = PageAllocator(pages or 0)
        self._prompt_tokens = prompt_tokens
        self._longest_short = longest_short
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        self._pages.release(request.pages)
        (self._running if request.pages else self._waiting).remove(request)

    def reset(self, requests: Collection[Request], pages: int) -> None:
        """Forget what the cache holds, and begin again with these."""
        for request in requests:
            request.pages = []
        self._pages = PageAllocator(pages)
        self._waiting = deque(requests)
        self._running = []

    def demand(self) -> tuple[int, int, int]:
        """Count the pages that the next step could use, that its largest request needs, and that hold unused prefixes."""
        waiting = list(itertools.islice(self._waiting, MOST_RUNNING - len(self._running)))
        added = sum(pages_for(len(request.tokens)) - len(request.pages) for request in self._running)
        admitted = sum(pages_for(len(request.tokens)) for request in waiting)
        largest = max((pages_for(len(request.tokens)) for request in (*self._running, *waiting)), default=0)
        return self._pages.count - self._pages.free + added + admitted, largest, self._pages.idle

    def grow(self, pages: int) -> None:
        """Take note that the cache now has so many pages."""
        self._pages.count = pages

    def plan(self) -> list[Segment]:
        """Return the next step's segments: a token for each request that is decoding, and chunks of prompts up to the
        budget.

        A segment may attend to pages that an earlier one in the list fills, so they must run in order or together.
        """
        if not self._pages.count:
            return [
                Segment(request, 0, len(request.tokens)) for request in itertools.islice(self._waiting, MOST_RUNNING)
            ]
        segments = []
        budget = self._prompt_tokens
        for request in list(self._running):
            if not (request.pages and self._grow(request)):
                continue
            if (unread := len(request.tokens) - request.read) == 1:
                segments.append(self._advance(request, 1))
            elif budget:
                segments.append(self._advance(request, min(unread, budget)))
                budget -= segments[-1].size
        while budget and self._waiting and len(self._running) < MOST_RUNNING and self._admit(self._waiting[0]):
            self._running.append(request := self._waiting.popleft())
            segments.append(self._advance(request, min(len(request.tokens) - request.read, budget)))
            budget -= segments[-1].size
        return segments

    def _admit(self, request: Request) -> bool:
        """Give a waiting request its pages, sharing any prefix that is cached. False if there is no room."""
        if request.is_long != (len(request.tokens) > self._longest_short):
            request.is_long = True
            request.keys = []
        reusable = (request.reported - 1) // PAGE_TOKENS  # The tokens after these are read for their logits.
        self._extend_keys(request, reusable)
        shared = self._pages.find(request.keys[:reusable])
        if (pages := self._pages.take(shared, pages_for(len(request.tokens)) - len(shared))) is None:
            return False
        request.pages = pages
        request.slots = _slots_of(pages)
        request.read = len(shared) * PAGE_TOKENS
        return True

    def _grow(self, request: Request) -> bool:
        """Find room for its latest token. Returns False if it has to wait instead."""
        if request.is_long != (len(request.tokens) > self._longest_short):
            self._preempt(request)
        while request.pages and len(request.tokens) > len(request.slots):
            if pages := self._pages.take((), 1):
                request.pages += pages
                request.slots = np.concatenate([request.slots, _slots_of(pages)])
            else:
                self._preempt(self._running[-1])
        return bool(request.pages)

    def _preempt(self, request: Request) -> None:
        """Take a running request's pages away, and put it first in the queue."""
        self.remove(request)
        request.pages = []
        self._waiting.appendleft(request)

    def _advance(self, request: Request, count: int) -> Segment:
        """Schedule a request's next `count` tokens, and publish the pages that they fill."""
        start = request.read
        request.read += count
        self._extend_keys(request, request.read // PAGE_TOKENS)
        for at in range(start // PAGE_TOKENS, request.read // PAGE_TOKENS):
            self._pages.publish(request.pages[at], request.keys[at])
        return Segment(request, start, request.read)

    def _extend_keys(self, request: Request, count: int) -> None:
        for at in range(len(request.keys), count):
            previous = request.keys[-1] if at else bytes([request.is_long])
            request.keys.append(key_after(previous, request.tokens[at * PAGE_TOKENS : (at + 1) * PAGE_TOKENS]))


def microbatches_of(segments: list[Segment], count: int) -> list[list[Segment]]:
    """Cut them into up to `count` lists with about as many tokens each, in order."""
    size = -(-sum(segment.size for segment in segments) // count)
    found: list[list[Segment]] = []
    room = 0
    for request, start, stop in segments:
        while start < stop:
            if not room:
                found.append([])
                room = size
            found[-1].append(taken := Segment(request, start, min(stop, start + room)))
            room -= taken.size
            start = taken.stop
    return found


def _slots_of(pages: list[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
