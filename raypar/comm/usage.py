"""How a rank has spent the last few minutes: in calls, and within those, waiting for its peers."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

TICKS_PER_SECOND = 10
HISTORY_SECONDS = 300
# In the place of an axis.
IN_CALLS, _TOKENS, _AT_PEAK = "", "#tokens", "#at peak"
_AXES = {"pipeline": "pp", "embedding": "pp", "position_embedding": "pp"}  # By the label of a group.

Tick = defaultdict[str, float]  # Seconds, by the label of a group, or IN_CALLS; and the tokens.


class Interval(NamedTuple):
    """A span of time in which a rank waited for one group."""

    label: str
    start: float  # By `time.monotonic()`.
    end: float


class Times(NamedTuple):
    """The seconds of one period."""

    in_calls: float
    waiting: Mapping[str, float]  # By axis.
    tokens: float = 0.0  # This rank's share of those that were trained on.
    at_peak: float = 0.0  # What their arithmetic would take at the device's peak, if that is known.

    @property
    def computing(self) -> float:
        return max(0.0, self.in_calls - sum(self.waiting.values()))


class Usage:
    """One rank's time in calls, and in waits by axis.

    Sums up by tenths of a second, so its size does not depend on how many collectives there are.
    """

    def __init__(self) -> None:
        self._call_began: float | None = None  # Of the running call, if that counts.
        self._call_ended: float | None = None
        self._lock = threading.Lock()
        self._ticks: dict[int, Tick] = {}
        self._waited_until = 0.0

    def begin_call(self, now: float, counts: bool) -> None:
        self._call_began = now if counts else None

    def end_call(self, now: float) -> None:
        with self._lock:
            if self._call_began is not None:
                _add(self._ticks, IN_CALLS, self._call_began, now)
                self._call_began = None
                self._call_ended = now

    def idle_for(self, now: float) -> float | None:
        """The seconds since the last call ended: 0 during one, and None before the first."""
        if self._call_began is not None:
            return 0.0
        return None if self._call_ended is None else now - self._call_ended

    def add_wait(self, label: str, start: float, end: float) -> None:
        """Count a wait of the host's. Time in which the host waits for two operations counts once."""
        with self._lock:
            if self._call_began is not None:
                _add(self._ticks, label, max(start, self._waited_until, self._call_began), end)
                self._waited_until = end

    def add_device_wait(self, label: str, seconds: float, end: float) -> None:
        """Count a wait of the GPU's stream. The host learns of these afterwards, and many at once."""
        with self._lock:
            if self._call_began is not None:
                _add(self._ticks, label, end - seconds, end)

    def add_training(self, tokens: float, at_peak: float, start: float, end: float) -> None:
        """Count a training step."""
        with self._lock:
            if self._call_began is not None and start < end:
                _add(self._ticks, _TOKENS, start, end, tokens / (end - start))
                _add(self._ticks, _AT_PEAK, start, end, at_peak / (end - start))

    def periods(self, start: float, end: float, count: int, open_waits: Iterable[Interval]) -> list[Times]:
        """Cut the time from the first activity after `start`, up to `end`, in `count` equal periods."""
        wanted = range(int(start * TICKS_PER_SECOND), int(end * TICKS_PER_SECOND) + 1)
        with self._lock:
            ticks = {number: self._ticks[number].copy() for number in wanted if number in self._ticks}
            if self._call_began is not None:
                began = max(self._call_began, wanted.start / TICKS_PER_SECOND)
                _add(ticks, IN_CALLS, began, min(time.monotonic(), wanted.stop / TICKS_PER_SECOND))
                for wait in open_waits:
                    _add(ticks, wait.label, max(wait.start, began, self._waited_until), wait.end)
        first = min(ticks, default=wanted.start)
        sums: list[Tick] = [defaultdict(float) for _ in range(count)]
        for number in ticks.keys() & wanted:
            for label, seconds in ticks[number].items():
                axis = label.removesuffix(" host")
                sums[(number - first) * count // (wanted.stop - first)][_AXES.get(axis, axis)] += seconds
        others = [[tick.pop(label, 0.0) for label in (IN_CALLS, _TOKENS, _AT_PEAK)] for tick in sums]
        return [Times(in_calls, dict(tick), *work) for tick, (in_calls, *work) in zip(sums, others, strict=True)]


def _add(ticks: dict[int, Tick], label: str, start: float, end: float, rate: float = 1.0) -> None:
    """Spread an interval over the ticks that it covers, and forget ticks that are too old."""
    start = max(start, end - HISTORY_SECONDS)
    number = int(start * TICKS_PER_SECOND)
    while start < end:
        if (tick := ticks.get(number)) is None:
            tick = ticks[number] = defaultdict(float)
            if len(ticks) > 1.1 * HISTORY_SECONDS * TICKS_PER_SECOND:
                for old in sorted(ticks)[: -HISTORY_SECONDS * TICKS_PER_SECOND]:
                    del ticks[old]
        number += 1
        stop = min(end, number / TICKS_PER_SECOND)
        tick[label] += rate * (stop - start)
        start = stop
