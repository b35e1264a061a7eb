"""A timeline of calls and collectives, in the trace event format that Perfetto reads."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from raypar.comm.records import Record
from raypar.protocol.calls import RankInfo

MOST_SPANS = 200_000  # Of each kind on each rank. Beyond it, the oldest go.


class Span(NamedTuple):
    track: str
    name: str
    start: float  # By the node's wall clock.
    end: float
    detail: str
    meeting: Hashable = None  # Equal on all sides of one collective or message.


class Trace:
    """What one rank collects."""

    def __init__(self) -> None:
        self.collectives: deque[tuple[Record, float]] = deque(maxlen=MOST_SPANS)
        self._calls: deque[tuple[str, str, float, float]] = deque(maxlen=MOST_SPANS)

    def add_call(self, name: str, outcome: str, began: float) -> None:
        self._calls.append((name, outcome, began, time.monotonic()))

    def spans(self) -> list[Span]:
        shift = time.time() - time.monotonic()
        calls = [Span("calls", name, start + shift, end + shift, outcome) for name, outcome, start, end in self._calls]
        return calls + [
            Span(f"{r.group.label} group", r.op, r.started + shift, end + shift, str(r), (r.call, r.lane, r.seq))
            for r, end in list(self.collectives)
        ]


def timeline(ranks: Sequence[Sequence[Span]], infos: Sequence[RankInfo]) -> dict[str, Any]:
    """One process per rank, one track per group, and an arrow from the last rank to arrive to each that waited."""
    origin = min((span.start for spans in ranks for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    meetings: defaultdict[Hashable, list[dict[str, Any]]] = defaultdict(list)
    first_track = 10 ** (len(str(len(infos))) + 2)  # Perfetto moves up a track that has its rank's number.
    for info, spans in zip(infos, ranks, strict=True):
        events.append(
            {"ph": "M", "pid": info.rank, "name": "process_name", "args": {"name": f"rank {info.rank} on {info.node}"}}
        )
        tracks: dict[tuple[str, int], list[Any]] = {}
        for span in sorted(spans, key=lambda each: each.start):
            level = 0  # Asynchronous operations overlap, which spans on one track may not.
            while (track := tracks.setdefault((span.track, level), [first_track + len(tracks), 0.0]))[1] > span.start:
                level += 1
            track[1] = span.end
            times = {"ts": (span.start - origin) * 1e6, "dur": (span.end - span.start) * 1e6}
            events.append(
                {
                    "ph": "X",
                    "pid": info.rank,
                    "tid": track[0],
                    "name": span.name,
                    **times,
                    "args": {"detail": span.detail},
                }
            )
            if span.meeting is not None:
                meetings[span.meeting].append(events[-1])
        for (name, _), (number, _) in tracks.items():
            events.append({"ph": "M", "pid": info.rank, "tid": number, "name": "thread_name", "args": {"name": name}})
    for sides in meetings.values():
        last = max(sides, key=lambda each: each["ts"])
        for side in sides:
            if side is not last and side["ts"] + side["dur"] > last["ts"]:
                side["args"] |= {"waited for rank": last["pid"], "waited (ms)": (last["ts"] - side["ts"]) / 1000}
                arrow = {"cat": "wait", "name": "waited for", "id": len(events), "ts": last["ts"]}
                events.append({**arrow, "ph": "s", "pid": last["pid"], "tid": last["tid"]})
                events.append({**arrow, "ph": "f", "bp": "e", "pid": side["pid"], "tid": side["tid"]})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
