"""Which tokens of which requests a step reads. Nothing here computes or sends, and a replica's ranks decide alike."""

from __future__ import annotations

import itertools
import math
from array import array
from collections import deque
from collections.abc import Collection, Sequence

from raypar.nn.inference.pages import PAGE_TOKENS, PageAllocator, key_after
from raypar.nn.inference.requests import Request, Segment

MOST_RUNNING = 256
MOST_UNPAGED = 32  # Without pages each request runs alone, so more would only take more memory.


class Scheduler:
    """Chooses the tokens for each step.

    First come, first served. If the cache is full, the latest request gives up its pages, and is read again later.
    """

    def __init__(
        self,
        pages: int | None,
        prompt_tokens: int,
        longest_short: float = math.inf,
        windows: Sequence[int | None] = (None,),
        page_tokens: int = PAGE_TOKENS,
    ) -> None:
        """With no `pages` there is no cache, and each segment is a whole sequence.

        `windows` has the sliding window of each group of layers. See `rotary` for `longest_short`.
        """
        self._pages = PageAllocator(pages or 0)
        self._prompt_tokens = prompt_tokens
        self._longest_short = longest_short
        self._windows = windows
        self._page_tokens = page_tokens
        self._waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        (self.running if request.pages else self._waiting).remove(request)
        for pages, freed in zip(request.pages, request.freed, strict=True):
            self._pages.release(pages[freed:])
        request.pages, request.freed, request.guesses = [], [], []

    def reset(self, requests: Collection[Request], pages: int) -> None:
        """Forget what the cache holds, and begin again with these."""
        for request in requests:
            request.pages, request.freed, request.guesses = [], [], []
        self._pages = PageAllocator(pages)
        self._waiting = deque(requests)
        self.running = []

    def most_pages(self, tokens: int, is_read_whole: bool = False) -> int:
        """The most pages that a request holds at once, on its way to so many tokens."""
        whole = self._pages_for(tokens)
        if is_read_whole:
            return whole * len(self._windows)
        return sum(
            min(whole, self._pages_for(window + self._prompt_tokens) + 1) if window else whole
            for window in self._windows
        )

    def demand(self) -> tuple[int, int, int]:
        """Count the pages that the next step could use, that its largest request needs, and that hold unused prefixes."""
        waiting = list(map(self._most_of, itertools.islice(self._waiting, MOST_RUNNING - len(self.running))))
        running = [len(request.tokens) + len(request.guesses) for request in self.running]
        added = sum(
            min(self._pages_for(lacking), self._pages_for(self._prompt_tokens) + 1) * len(self._windows)
            for request, length in zip(self.running, running, strict=True)
            if (lacking := length - len(request.pages[0]) * self._page_tokens) > 0
        )
        wanted = self._pages.count - self._pages.free + added + sum(waiting)
        return wanted, max([self.most_pages(max(running, default=0)), *waiting]), self._pages.idle

    def grow(self, pages: int) -> None:
        """Take note that the cache now has so many pages."""
        self._pages.count = pages

    def plan(self, may_preempt: bool = True) -> list[Segment]:
        """Return the next step's segments: a token and its guesses for each request that is decoding, and chunks of
        prompts up to the budget.

        A segment may attend to pages that an earlier one in the list fills, so they must run in order or together.
        While earlier segments are still running, pass `may_preempt=False`: no request then loses its pages.
        """
        if not self._pages.count:
            return [
                Segment(request, 0, len(request.tokens)) for request in itertools.islice(self._waiting, MOST_UNPAGED)
            ]
        for request in self.running if any(self._windows) else ():
            self._slide(request)
        segments = []
        budget = self._prompt_tokens
        for request in list(self.running):
            if request.pages and request.is_long != (len(request.tokens) > self._longest_short):
                self._preempt(request)
            unread = len(request.tokens) - request.read
            count = 1 if unread == 1 else min(unread, budget)
            if count and self._make_room(request, request.read + count, may_preempt):
                segments.append(self.advance(request, count))
                budget -= count * (unread > 1)
            elif count and not may_preempt:
                return list(
                    map(self._with_guesses, segments)
                )  # Later requests must not take the pages that it waits for.
        while budget and self._waiting and len(self.running) < MOST_RUNNING and self._admit(self._waiting[0]):
            self.running.append(request := self._waiting.popleft())
            count = min(len(request.tokens) - request.read, budget) if request.inputs is None else request.prompt_length
            self._extend(request, request.read + count)
            segments.append(self.advance(request, count))
            budget -= min(count, budget)
        return list(map(self._with_guesses, segments))

    def advance(self, request: Request, count: int) -> Segment:
        """Count a request's next tokens as read, and publish the pages that they fill."""
        start = request.read
        stop = request.read = start + count
        # The tokens of a request with images do not say what its pages hold.
        for at in range(start // self._page_tokens, stop // self._page_tokens) if request.inputs is None else ():
            self._extend_keys(request, at + 1)
            for group, pages in enumerate(request.pages):
                self._pages.publish(pages[at], request.keys[at] + bytes([group]))
        return Segment(request, start, stop)

    def _with_guesses(self, segment: Segment) -> Segment:
        """Add as many of a request's guesses as there is room for, at no other request's cost."""
        if not (request := segment.request).guesses:
            return segment
        room = (len(request.pages[0]) + self._pages.free // len(self._windows)) * self._page_tokens
        last = min(room, request.max_total_tokens - 1, math.inf if request.is_long else self._longest_short)
        del request.guesses[max(0, int(last) - segment.stop) :]
        self._extend(request, stop := segment.stop + len(request.guesses))
        return Segment(request, segment.start, stop)

    def _admit(self, request: Request) -> bool:
        """Give a waiting request the pages of any prefix that is cached. False if there is no room for the rest."""
        if request.is_long != (len(request.tokens) > self._longest_short):
            request.is_long = True
            request.keys = []
        count = (request.reported - 1) // self._page_tokens  # The tokens after these pages are read for their logits.
        count *= request.inputs is None
        self._extend_keys(request, count)
        found = [
            [self._pages.find(key + bytes([group])) for key in request.keys[:count]]
            for group in range(len(self._windows))
        ]
        while True:
            firsts = self._first_needed(count * self._page_tokens)
            needed = [pages[first:count] for pages, first in zip(found, firsts, strict=True)]
            if not (
                gaps := [first + own.index(None) for own, first in zip(needed, firsts, strict=True) if None in own]
            ):
                break
            count = min(gaps)
        shared = [page for own in needed for page in own if page is not None]
        new = (self._pages_for(len(request.tokens)) - count) * len(self._windows)
        if not self._pages.has_room(shared, min(new, self._most_of(request) - len(shared))):
            return False
        self._pages.share(shared)
        request.pages = [array("q", [page or 0 for page in pages[:count]]) for pages in found]
        request.freed = firsts
        request.read = count * self._page_tokens
        return True

    def _make_room(self, request: Request, tokens: int, may_preempt: bool) -> bool:
        """Find pages for a request's first so many tokens. Returns False if it has to wait instead."""
        while request.pages and len(request.pages[0]) * self._page_tokens < tokens:
            if (self._pages_for(tokens) - len(request.pages[0])) * len(self._windows) <= self._pages.free:
                self._extend(request, tokens)
            elif may_preempt:
                self._preempt(self.running[-1])
            else:
                return False
        return bool(request.pages)

    def _most_of(self, request: Request) -> int:
        return self.most_pages(len(request.tokens), request.inputs is not None)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _extend(self, request: Request, tokens: int) -> None:
        for pages in request.pages:
            pages.extend(self._pages.take() for _ in range(len(pages), self._pages_for(tokens)))

    def _slide(self, request: Request) -> None:
        """Give up the pages that have left their group's window."""
        for group, first in enumerate(self._first_needed(request.read)):
            if first > request.freed[group]:
                self._pages.release(request.pages[group][request.freed[group] : first])
                request.freed[group] = first

    def _first_needed(self, position: int) -> list[int]:
        """For each group, the first page that the token at this position attends to."""
        return [max(0, position + 1 - window) // self._page_tokens if window else 0 for window in self._windows]

    def _preempt(self, request: Request) -> None:
        """Take a running request's pages away, and put it first in the queue."""
        self.remove(request)
        self._waiting.appendleft(request)

    def _extend_keys(self, request: Request, count: int) -> None:
        for at in range(len(request.keys), count):
            adapter = request.adapter.key if request.adapter else ""
            previous = request.keys[-1] if at else f"{request.is_long} {adapter} ".encode()
            request.keys.append(
                key_after(previous, request.tokens[at * self._page_tokens : (at + 1) * self._page_tokens])
            )


def microbatches_of(segments: list[Segment], count: int) -> list[list[Segment]]:
    """Cut them into up to `count` lists with about as many tokens each, in order. A token stays with its guesses."""
    if count == 1:
        return [segments] if segments else []
    size = -(-sum(segment.size for segment in segments) // count)
    found: list[list[Segment]] = []
    room = 0
    for request, start, stop in segments:
        while start < stop:
            if room <= 0:
                found.append([])
                room = size
            found[-1].append(taken := Segment(request, start, stop if request.guesses else min(stop, start + room)))
            room -= taken.size
            start = taken.stop
    return found
