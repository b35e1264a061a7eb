"""A rank's running record of its collectives."""

from __future__ import annotations

import copy
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable, MutableSequence
from types import FrameType

from raypar.comm.records import BALANCE_MODULUS, Lane, LaneTally, OpRecord, Traffic, digest
from raypar.comm.usage import Interval, Usage
from raypar.errors import UsageError
from raypar.util.sources import Origin, origin_of

RECENT = 64
POST_MORTEM_THREAD = "raypar-pdb"


class FlightRecorder:
    """Counts operations by lane, keeps the latest, and knows which have not ended.

    `balance` is a checksum whose sum over all ranks is zero when every operation of the call met its match. So the
    caller can verify a call from one integer per rank, and the ranks never synchronise for it.
    """

    def __init__(self, rank: int, usage: Usage | None = None) -> None:
        self.rank = rank
        self._usage = usage or Usage()
        self.balance = 0
        self.call: Hashable = None
        self.ended = 0  # How many operations have.
        self.trace: MutableSequence[tuple[OpRecord, float]] | None = None  # While tracing: each record, and its end.
        self.side_threads: set[int] = set()
        self._lock = threading.RLock()
        self._tallies: dict[Lane, LaneTally] = {}
        self._recent: deque[OpRecord] = deque(maxlen=RECENT)
        self._pending: dict[OpRecord, None] = {}
        self._main = threading.main_thread().ident

    def begin_call(self, call: Hashable) -> None:
        """Start counting anew, for the call with this id."""
        if not self._tallies:
            self.call = call
            return
        with self._lock:
            self.call = call
            self.balance = 0
            self._tallies = {}

    def open(self, record: OpRecord) -> None:
        """Note that an operation has been issued, with the user's line that issued it."""
        record.started = time.monotonic()
        record.mark = digest(record.signature)
        if threading.get_ident() == self._main:
            record.file, record.line = _user_line(sys._getframe(1))
        elif isinstance(threading.current_thread(), threading._DummyThread):
            # Threads that Python did not start, such as autograd's, work for the main thread, and may have no other frames.
            record.file, record.line = _user_line(sys._current_frames()[self._main or 0])
        else:
            record.file, record.line = _user_line(sys._getframe(1))
            if threading.current_thread().name == POST_MORTEM_THREAD:  # It could meet the next call's collective.
                raise UsageError("A post-mortem cannot communicate. `all p x` shows each rank's value.")
            record.side_thread = True
            self.side_threads.add(threading.get_ident())
        with self._lock:
            record.call = self.call
            self._pending[record] = None
            self._recent.append(record)
            if record.lane.target is None or record.lane.source is not None:
                self._count(record)

    def resolve_source(self, record: OpRecord, source: int) -> None:
        """A receive from any source has found its sender."""
        with self._lock:
            record.lane = record.lane._replace(source=source)
            self._count(record)

    def close(self, record: OpRecord) -> None:
        """Note that an operation has ended, and count the time that the program waited for it."""
        now = time.monotonic()
        with self._lock:
            self._pending.pop(record, None)
            self.ended += 1
            if self.trace is not None:
                self.trace.append((record, now))
            # torch waits for futures where Python cannot see it. As in DDP, it is the last one that holds the rank up.
            is_wait = record.waited or record.waited_at or (record.has_future and not self._pending)
            if is_wait and record.can_block_program:
                self._usage.add_wait(record.group.label, record.waiting_since, now)

    def open_wait(self) -> list[Interval]:
        """What the program is waiting for now, if anything."""
        for record in self.pending():
            if record.waited and record.can_block_program:
                return [Interval(record.group.label, record.waiting_since, time.monotonic())]
        return []

    def is_open(self, record: OpRecord) -> bool:
        return record in self._pending

    def pending(self) -> list[OpRecord]:
        with self._lock:
            return list(self._pending)

    def traffic(self) -> Traffic:
        """Return a copy of the record, for a dump."""
        with self._lock:
            tallies = {lane: copy.copy(tally) for lane, tally in self._tallies.items()}
            return Traffic(
                time.monotonic(), tallies, list(self._recent), [copy.copy(record) for record in self._pending]
            )

    def _count(self, record: OpRecord) -> None:
        """Number an operation within its lane, and add it to the balance."""
        tally = self._tallies.get(record.lane) or self._new_tally(record)
        record.seq = tally.count = tally.count + 1
        tally.last = record
        tally.side_thread |= record.side_thread
        mark = hash((tally.seed, record.seq, record.mark))
        tally.digest ^= mark
        balance = self.balance + mark * tally.weight
        if record.splits:
            for peer, sent, expected in zip(record.group.members, *record.splits, strict=False):
                balance += hash((mark, self.rank, peer, sent)) - hash((mark, peer, self.rank, expected))
        self.balance = balance % BALANCE_MODULUS

    def _new_tally(self, record: OpRecord) -> LaneTally:
        """Begin a lane, with a weight such that the weights of all its sides add up to zero."""
        key, source, target, tag = record.lane
        # Unlike a string's, the hash of a tuple of integers is the same in every process.
        seed = hash((digest(key), source or 0, target or 0, tag or 0))
        members = record.group.members
        if target is not None:
            weight = 1 if record.op == "send" else -1
        else:
            weight = 1 - len(members) if self.rank == members[0] else 1
        tally = self._tallies[record.lane] = LaneTally(record, seed, weight)
        return tally


def _user_line(frame: FrameType) -> tuple[str, int]:
    """The innermost line outside torch, Ray and raypar."""
    at: FrameType | None = frame
    while at is not None and _is_library(at.f_code.co_filename):
        at = at.f_back
    at = at or frame
    return at.f_code.co_filename, at.f_lineno


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    return origin_of(file) in Origin.TORCH | Origin.RAY | Origin.RAYPAR
