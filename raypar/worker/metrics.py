"""What a rank reports to Ray's metrics."""

from __future__ import annotations

import time

from ray.util import metrics

from raypar.comm.usage import TICKS_PER_SECOND
from raypar.worker.observer import Observer

REPORT_SECONDS = 5.0


class Metrics:
    """A rank's counters of time and its gauge of memory. The control thread reports them, so a call does not pay for it."""

    def __init__(self, observer: Observer, world: str, rank: int) -> None:
        self._observer = observer
        self._tags = {"world": world, "rank": str(rank)}
        self._reported_until = int(time.monotonic())
        keys = tuple(self._tags)
        self._computing = metrics.Counter("raypar_computing_seconds", "In calls, and not waiting for peers.", keys)
        self._waiting = metrics.Counter("raypar_waiting_seconds", "Waiting for peers, by axis.", (*keys, "axis"))
        self._memory = metrics.Gauge("raypar_memory_bytes", "Reserved on the GPU, or else resident.", keys)

    def report_if_due(self) -> None:
        until = int(time.monotonic())
        if until < self._reported_until + REPORT_SECONDS:
            return
        half_tick = 0.5 / TICKS_PER_SECOND  # So that each tick is in one report.
        (times,) = self._observer.periods(self._reported_until + half_tick, until - half_tick, 1)
        self._reported_until = until
        self._memory.set(self._observer.vitals().memory, self._tags)
        if times.computing:
            self._computing.inc(times.computing, self._tags)
        for axis, seconds in times.waiting.items():
            if seconds > 0:
                self._waiting.inc(seconds, self._tags | {"axis": axis})
