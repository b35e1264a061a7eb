"""One communicator in use: connecting it, queueing work on it, and knowing what has yet to end."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from raypar.comm.cuda import runtime
from raypar.comm.cuda.communicator import Communicator, Transfer
from raypar.comm.cuda.rendezvous import meet
from raypar.comm.epoch import Epoch
from raypar.comm.records import Record
from raypar.comm.store import EpochStore
from raypar.errors import UsageError
from raypar.ipc.waiting import wait_until

POLL_EVERY = 16  # Blocking operations that may pile up before the oldest is looked at.
LONGEST_PAUSE = 0.005
FIRST_USE_SECONDS = 5.0

# An operation's records, the event that follows it, and what keeps its tensors alive if it runs on another stream.
InFlight = tuple[Sequence[Record], torch.cuda.Event, list[object] | None]


class Connection:
    """NCCL runs a communicator's operations in the order they were issued, so they also end in that order."""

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
        self._polling = threading.Lock()
        self._connecting = threading.Lock()

    def connect(self, records: Sequence[Record]) -> None:
        with self.first_use(None, records):
            if not self.prepared:
                self.communicator.connect()

    def connect_pair(self, records: Sequence[Record]) -> None:
        """Connect, and send a byte each way: NCCL sets up each direction at its first use, and blocks for it."""
        with self.first_use(None, records):
            if not self.prepared and self.size > 1:
                self.communicator.connect()
                with torch.cuda.stream(self.stream):
                    out, back = torch.empty(2, 1, dtype=torch.uint8, device=self.device)
                    peer = 1 - self._rank
                    self.communicator.exchange([Transfer(True, out, peer), Transfer(False, back, peer)])

    @contextlib.contextmanager
    def first_use(self, pattern: str | None, records: Sequence[Record]) -> Iterator[None]:
        """Enter a block in which NCCL connects, once all ranks are there. An abort waits until it is left."""
        if self.size > 1 and torch.cuda.is_current_stream_capturing():
            raise UsageError("NCCL cannot connect while a CUDA graph is captured. Run the same code once beforehand.")
        with self._connecting:
            self.epoch.check()
            if pattern not in self.prepared and self.size > 1:  # Another thread may have come first.
                for record in records:
                    record.begin_waiting()
                meet(self._store, pattern or "connect", self.size)
            yield
            self.prepared.add(pattern)
            for record in records:
                record.waited = False

    def follow(self, records: Sequence[Record]) -> None:
        """Note an operation that has just been queued on the current stream."""
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event()
        event.record(runtime.current_stream(self.device))
        self._in_flight.append((records, event, None))
        if len(self._in_flight) > POLL_EVERY:
            self.poll()

    def run_aside(self, run: Callable[[], object], records: Sequence[Record], held: list[object]) -> torch.cuda.Event:
        """Queue `run` on the connection's own stream, behind the current one. Returns the event that follows it.

        `held` is kept until then, since torch would give its tensors' memory to the current stream's next kernel.
        """
        current = runtime.current_stream(self.device)
        event = torch.cuda.Event()
        event.record(current)
        event.wait(self.stream)
        torch.cuda.set_stream(self.stream)
        try:
            run()
        finally:
            torch.cuda.set_stream(current)
        event.record(self.stream)
        if not torch.cuda.is_current_stream_capturing():
            self.poll()
            self._in_flight.append((records, event, held))
        return event

    def poll(self) -> None:
        """Close the records of what has ended. After an abort everything ends, with garbage, so nothing is closed."""
        in_flight = self._in_flight
        epoch = self.epoch
        with self._polling:
            while in_flight and in_flight[0][1].query() and not epoch.aborted:
                records, event, held = in_flight.popleft()
                for record in records:
                    epoch.recorder.close(record)
                if held is None:
                    self._spare_events.append(event)
                else:
                    held.clear()

    def unfinished(self) -> list[Record]:
        with self._polling:
            return [record for records, _, _ in list(self._in_flight) for record in records]

    def wait_for(self, records: Sequence[Record], seconds: float = math.inf) -> None:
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
    """False if the time ran out. Unlike CUDA's own waits, this one ends with `Aborted` as soon as the epoch does."""

    def is_ready() -> bool:
        if ready():
            return True
        epoch.check()
        return False

    return wait_until(is_ready, seconds, LONGEST_PAUSE, slack=0.02)
