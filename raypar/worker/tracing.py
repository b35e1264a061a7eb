"""Collecting a rank's calls and collectives for `world.trace`."""

from __future__ import annotations

import math
import time
from collections import deque

from raypar.comm.fabric import Fabric
from raypar.comm.records import OpRecord
from raypar.protocol.calls import Span

MOST_SPANS = 200_000  # Of each kind. Beyond it, the oldest go.


class Tracer:
    """Keeps the start and end of each call and collective, while tracing is on."""

    def __init__(self, fabric: Fabric | None) -> None:
        self._fabric = fabric
        self._since = math.inf
        self._calls: deque[tuple[str, str, float, float]] = deque(maxlen=MOST_SPANS)
        self._collectives: deque[tuple[OpRecord, float]] = deque(maxlen=MOST_SPANS)

    def add_call(self, name: str, outcome: str, began: float) -> None:
        if began > self._since:
            self._calls.append((name, str(outcome), began, time.monotonic()))

    def switch(self, on: bool) -> list[Span]:
        """Return the spans so far, and start anew or stop."""
        shift = time.time() - time.monotonic()
        spans = [Span("calls", name, start + shift, end + shift, outcome) for name, outcome, start, end in self._calls]
        for record, end in list(self._collectives):
            track = f"{record.group.label} group"
            operation = record.call, record.lane, record.seq
            spans.append(Span(track, record.op, record.started + shift, end + shift, str(record), operation))
        self._calls.clear()
        self._collectives.clear()
        self._since = time.monotonic() if on else math.inf
        if self._fabric is not None:
            self._fabric.epoch.recorder.trace = self._collectives if on else None
        return spans
