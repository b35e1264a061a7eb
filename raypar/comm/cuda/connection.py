"""One communicator in use: connecting it, queueing work on it, and knowing what has yet to end."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from raypar.comm.cuda import runtime
from raypar.comm.cuda.communicator import Communicator, NcclTransfer
from raypar.comm.cuda.rendezvous import meet
from raypar.comm.epoch import Epoch
from raypar.comm.records import OpRecord
from raypar.comm.store import EpochStore
from raypar.comm.usage import Interval
from raypar.errors import UsageError
from raypar.ipc.polling import wait_until

POLL_EVERY = 16  # Blocking operations that may pile up before the oldest is looked at.
LONGEST_PAUSE = 0.005
FIRST_USE_SECONDS = 5.0


@dataclass(slots=True)
class InFlight:
    """An operation that has been queued."""

    records: Sequence[OpRecord]
    end: torch.cuda.Event
    held: list[object] | None = None  # What keeps its tensors alive, if it runs on another stream.
    since: torch.cuda.Event | None = None  # Where the program's stream begins to wait for it.
    reached_at: float = 0.0  # When the host first saw that the stream had come to `since`.


class NcclConnection:
    """One communicator, and the operations that are queued on it.

    NCCL runs a communicator's operations in the order they were issued, so they also end in that order.
    """

    def __init__(self, store: EpochStore, communicator: Communicator, rank: int, size: int) -> None:
        self.communicator = communicator
        self.epoch = store.epoch
        self.device = store.epoch.site.device
        self.size = size
        self.stream = torch.cuda.Stream(self.device, priority=-1)  # For asynchronous operations.
        self.prepared: set[str | None] = set()  # The patterns that need no more connecting. None is NCCL's own rings.
        self._store = store
        self._rank = rank
        self._in_flight: deque[InFlight] = deque()
        self._spare_events: list[torch.cuda.Event] = []
        self._meeting: Interval | None = None  # While the host waits for the others to come and connect.
        self._polling = threading.Lock()
        self._connecting = threading.Lock()

    def connect(self, records: Sequence[OpRecord]) -> None:
        with self.first_use(None, records):
            if not self.prepared:
                self.communicator.connect()

    def connect_pair(self, records: Sequence[OpRecord]) -> None:
        """Connect, and send a byte each way: NCCL sets up each direction at its first use, and blocks for it."""
        with self.first_use(None, records):
            if not self.prepared and self.size > 1:
                self.communicator.connect()
                with torch.cuda.stream(self.stream):
                    out, back = torch.empty(2, 1, dtype=torch.uint8, device=self.device)
                    peer = 1 - self._rank
                    self.communicator.exchange([NcclTransfer(True, out, peer), NcclTransfer(False, back, peer)])

    @contextlib.contextmanager
    def first_use(self, pattern: str | None, records: Sequence[OpRecord]) -> Iterator[None]:
        """Enter a block in which NCCL connects, once all ranks are there. An abort waits until it is left."""
        if self.size > 1 and torch.cuda.is_current_stream_capturing():
            raise UsageError("NCCL cannot connect while a CUDA graph is captured. Run the same code once beforehand.")
        with self._connecting:
            self.epoch.check()
            if pattern not in self.prepared and self.size > 1:  # Another thread may have come first.
                for record in records:
                    record.begin_waiting()
                self._meet(pattern or "connect", records[0])
            yield
            self.prepared.add(pattern)
            for record in records:
                record.waited = False

    def _meet(self, name: str, record: OpRecord) -> None:
        """Wait in the store until all ranks have come to connect. The time counts as waiting."""
        self._meeting = None if record.side_thread else Interval(record.group.label, time.monotonic(), 0.0)
        try:
            meet(self._store, name, self.size)
        finally:
            if self._meeting is not None:
                self.epoch.site.usage.add_wait(*self._meeting._replace(end=time.monotonic()))
            self._meeting = None

    def mark(self) -> torch.cuda.Event:
        """An event at the end of the current stream."""
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)
        event.record(runtime.current_stream(self.device))
        return event

    def follow(self, records: Sequence[OpRecord], since: torch.cuda.Event | None = None) -> None:
        """Note an operation that has just been queued on the current stream, behind the event `since`."""
        self._in_flight.append(InFlight(records, self.mark(), None, since))
        if len(self._in_flight) > POLL_EVERY:
            self.poll()

    def run_aside(self, run: Callable[[], object], records: Sequence[OpRecord], held: list[object]) -> InFlight:
        """Queue `run` on the connection's own stream, behind the current one.

        `held` is kept until it ends, since torch would give its tensors' memory to the current stream's next kernel.
        """
        current = runtime.current_stream(self.device)
        is_capturing = torch.cuda.is_current_stream_capturing()
        event = torch.cuda.Event(enable_timing=not is_capturing)
        event.record(current)
        event.wait(self.stream)
        torch.cuda.set_stream(self.stream)
        try:
            run()
        finally:
            torch.cuda.set_stream(current)
        event.record(self.stream)
        flight = InFlight(records, event, held)
        if not is_capturing:
            self.poll()
            self._in_flight.append(flight)
        return flight

    def poll(self) -> None:
        """Close the records of what has ended. After an abort everything ends, with garbage, so nothing is closed."""
        in_flight = self._in_flight
        epoch = self.epoch
        label = ""
        milliseconds = 0.0
        with self._polling:
            while in_flight and in_flight[0].end.query() and not epoch.aborted:
                flight = in_flight.popleft()
                for record in flight.records:
                    epoch.recorder.close(record)
                if flight.since is not None:
                    label = flight.records[0].group.label
                    milliseconds += self._wait_in(flight, flight.since)
                if flight.held is None:
                    self._spare_events.append(flight.end)
                else:
                    flight.held.clear()
        if milliseconds:
            epoch.site.usage.add_device_wait(label, milliseconds / 1000, time.monotonic())

    def _wait_in(self, flight: InFlight, since: torch.cuda.Event) -> float:
        """Return the milliseconds for which the program's stream waited for an operation.

        The host runs ahead, so only the GPU's own clock shows that.
        """
        record = flight.records[0]
        is_overlapped = not record.waited and self._in_flight  # As are all of DDP's buckets but the last.
        if record.side_thread or is_overlapped or not (flight.held is None or since.query()):
            return 0.0
        milliseconds: float = since.elapsed_time(flight.end)
        self._spare_events.append(since)
        return max(0.0, milliseconds)

    def notice_wait(self) -> None:
        """Ask CUDA whether the program's stream has reached the oldest operation, and note when for `open_wait`."""
        with self._polling:
            flight = self._in_flight[0] if self._in_flight else None
            if flight and flight.since and not flight.reached_at and flight.since.query():
                flight.reached_at = time.monotonic()

    def open_wait(self) -> list[Interval]:
        """What the program, or its stream, is waiting for now, if anything."""
        if meeting := self._meeting:
            return [meeting._replace(end=time.monotonic())]
        with self._polling:
            flight = self._in_flight[0] if self._in_flight else None
        if flight and flight.reached_at and not flight.records[0].side_thread:
            return [Interval(flight.records[0].group.label, flight.reached_at, time.monotonic())]
        return []

    def unfinished(self) -> list[OpRecord]:
        """The records of the operations that are not known to have ended."""
        with self._polling:
            return [record for flight in list(self._in_flight) for record in flight.records]

    def wait_for(self, records: Sequence[OpRecord], seconds: float = math.inf) -> None:
        """Block the host until these have ended on the device."""

        def have_ended() -> bool:
            self.poll()
            return not any(map(self.epoch.recorder.is_open, records))

        if not poll_until(have_ended, self.epoch, seconds):
            raise RuntimeError(f"Timed out after {seconds:g} s waiting for {records[0]}")

    def abort(self) -> None:
        # NCCL may crash or spin if it is aborted while it connects. All ranks are there, so that ends by itself,
        # unless a later pattern's first use is held up by an earlier operation, which only this abort releases.
        if self._connecting.acquire(timeout=FIRST_USE_SECONDS if self.prepared else -1):
            self._connecting.release()
        self.communicator.abort()

    def close(self) -> None:
        self.communicator.close()
        self._in_flight.clear()
        self._store.clear()


def poll_until(ready: Callable[[], bool], epoch: Epoch, seconds: float = math.inf) -> bool:
    """Call `ready` until it is true.

    False if the time ran out. Unlike CUDA's own waits, this one ends with `Aborted` as soon as the epoch does.
    """

    def is_ready() -> bool:
        if ready():
            return True
        epoch.check()
        return False

    return wait_until(is_ready, seconds, LONGEST_PAUSE, slack=0.02)
