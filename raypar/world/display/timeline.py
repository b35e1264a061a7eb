"""A timeline of calls and collectives, in the trace event format that Perfetto reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from raypar.protocol.calls import Span
from raypar.protocol.startup import RankInfo

NUDGE = 0.1  # Microseconds.


def timeline(ranks: Sequence[Sequence[Span]], infos: Sequence[RankInfo]) -> dict[str, Any]:
    """One process per rank, one track per group, and an arrow from the last rank to arrive to each that waited."""
    origin = min((span.start for spans in ranks for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    operations: defaultdict[Hashable, list[dict[str, Any]]] = defaultdict(list)
    first_track = 10 ** (len(str(len(infos))) + 2)  # Perfetto moves up a track that has its rank's number.
    for info, spans in zip(infos, ranks, strict=True):
        events.append(
            {"ph": "M", "pid": info.rank, "name": "process_name", "args": {"name": f"rank {info.rank} on {info.node}"}}
        )
        tracks: dict[tuple[str, int], list[Any]] = {}
        for span in sorted(spans, key=lambda span: span.start):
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
            if span.operation is not None:
                operations[span.operation].append(events[-1])
        for (name, _), (number, _) in tracks.items():
            events.append({"ph": "M", "pid": info.rank, "tid": number, "name": "thread_name", "args": {"name": name}})
    for sides in operations.values():
        last = max(sides, key=lambda event: event["ts"])
        for side in sides:
            if side is not last and (left := side["ts"] + side["dur"] - last["ts"]) > 2 * NUDGE:
                side["args"] |= {"waited for rank": last["pid"], "waited (ms)": (last["ts"] - side["ts"]) / 1000}
                # Perfetto points an arrow at whichever span starts later, so it ends in one that starts as the wait ends.
                after = {"pid": side["pid"], "tid": side["tid"], "ts": last["ts"] + NUDGE}
                events.append({**after, "ph": "X", "name": f"rank {last['pid']} has come", "dur": left - 2 * NUDGE})
                arrow = {"cat": "wait", "name": "waited for", "id": len(events)}
                events.append({**arrow, "ph": "s", "pid": last["pid"], "tid": last["tid"], "ts": last["ts"]})
                events.append({**arrow, "ph": "f", "bp": "e", **after})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
