"""Finding mismatches in the ranks' flight recorders. Pure functions: no Ray, no clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from raypar.comm.records import Lane, LaneTally, OpRecord
from raypar.coordinator.diagnosis.wait_graph import Deadlock, Dumps, OperationKey, WaitGraph
from raypar.protocol.commands import Failure, RecorderDump

BATCH_HINT = " On NCCL, sends and receives that must make progress together go in one batch_isend_irecv."


class Mismatch(NamedTuple):
    """A disagreement between ranks, with what each of them did."""

    headline: str
    calls: dict[int, str]
    hint: str = ""


def first_failures(before: Dumps, after: Dumps) -> Mismatch | dict[int, Failure]:
    """Why a call failed, from snapshots taken `before` and `after` its abort, which makes other ranks raise too."""
    snapshots = {**before, **after}
    failures = {rank: dump.failure for rank, dump in snapshots.items() if dump.failure}
    if own := {rank: failure for rank, failure in failures.items() if failure.own}:
        return own
    if across := {rank: failure.summary for rank, failure in failures.items() if failure.link_mismatch}:
        return Mismatch("The two worlds of a link disagree", across)
    return disagreement(snapshots) or {rank: dump.failure for rank, dump in before.items() if dump.failure}


def disagreement(snapshots: Dumps) -> Mismatch | None:
    """Find ranks that issued different things in the same place of the same lane."""
    unsure = _side_lanes(snapshots)
    places: defaultdict[OperationKey, dict[int, OpRecord]] = defaultdict(dict)
    for rank, snapshot in snapshots.items():
        for record in (*snapshot.traffic.recent, *snapshot.traffic.pending):
            if record.seq and record.call == snapshot.call and record.lane not in unsure:
                places[record.lane, record.call, record.seq][rank] = record
    for _, sides in sorted(places.items(), key=lambda item: item[0][2]):
        if len({record.signature for record in sides.values()}) > 1 or _splits_differ(sides):
            what = "a message" if next(iter(sides.values())).is_message else "a collective"
            return Mismatch(f"Ranks disagree on {what}", {rank: f"called {record}" for rank, record in sides.items()})
    for tallies in _tallies(snapshots, unsure).values():
        if len({tally.count for tally in tallies.values()}) == 1 and len({t.digest for t in tallies.values()}) > 1:
            calls = {rank: f"made {tally.count} calls, the last {tally.last}" for rank, tally in tallies.items()}
            return Mismatch("Ranks disagree on a collective earlier in this call", calls)
    return None


def desertion(snapshots: Dumps, graph: WaitGraph) -> Mismatch | None:
    """Find a rank that has returned without an operation that a peer issued."""
    unsure = _side_lanes(snapshots)
    returned = {rank for rank, snapshot in snapshots.items() if not snapshot.running}
    if not returned:
        return None
    for lane, tallies in _tallies(snapshots, unsure).items():
        rank, ahead = max(tallies.items(), key=lambda item: item[1].count)
        counts = {peer: tallies[peer].count if peer in tallies else 0 for peer in ahead.last.partners(rank)}
        if absent := [peer for peer, count in counts.items() if peer in returned and count < ahead.count]:
            seq = min(counts[peer] for peer in absent) + 1
            calls = {
                peer: f"called {_find(snapshots[peer], lane, seq) or tally.last}"
                for peer, tally in tallies.items()
                if tally.count >= seq
            }
            return _deserted(calls, absent, snapshots)
    for rank, snapshot in snapshots.items():
        for record in snapshot.traffic.pending:
            if record.seq or record.side_thread:
                continue
            senders = graph.absent(rank, record)  # For this receive from any source; none if a message is on its way.
            if senders and senders <= returned:
                return _deserted({rank: f"called {record}"}, sorted(senders), snapshots)
    return None


def deadlocked(deadlock: Deadlock) -> Mismatch:
    """Describe a deadlock as a mismatch."""
    calls = {rank: f"waited in {record}" for rank, record in deadlock.ranks.items()}
    needs_batch = deadlock.on_device and all(wait.is_message for wait in deadlock.ranks.values())
    return Mismatch("Ranks wait for each other in different operations", calls, BATCH_HINT if needs_batch else "")


def _find(snapshot: RecorderDump, lane: Lane, seq: int) -> OpRecord | None:
    records = (*snapshot.traffic.pending, *snapshot.traffic.recent)
    return next((r for r in records if (r.lane, r.seq, r.call) == (lane, seq, snapshot.call)), None)


def _tallies(snapshots: Dumps, unsure: set[Lane]) -> dict[Lane, dict[int, LaneTally]]:
    """Return each rank's count in each lane in which counts can be compared."""
    lanes: defaultdict[Lane, dict[int, LaneTally]] = defaultdict(dict)
    for rank, snapshot in snapshots.items():
        for lane, tally in snapshot.traffic.tallies.items():
            if lane not in unsure:
                lanes[lane][rank] = tally
    for rank, snapshot in snapshots.items():
        # A receive from any source is counted only once its message is in. Until then the send has no known match.
        for record in {record.lane: record for record in snapshot.traffic.pending if not record.seq}.values():
            for peer in record.partners(rank):
                lanes.pop(record.lane._replace(source=peer), None)
    return lanes


def _side_lanes(snapshots: Dumps) -> set[Lane]:
    """Lanes used by a background thread. That may straddle two calls, so counts within one prove nothing."""
    traffic = [snapshot.traffic for snapshot in snapshots.values()]
    counted = {lane for rank_traffic in traffic for lane, tally in rank_traffic.tallies.items() if tally.side_thread}
    return counted | {record.lane for rank_traffic in traffic for record in rank_traffic.pending if record.side_thread}


def _splits_differ(sides: Mapping[int, OpRecord]) -> bool:
    """Whether some rank of an all-to-all sends another number of elements than its peer expects."""
    splits = {record.group.members.index(rank): record.splits for rank, record in sides.items() if record.splits}
    return any(splits[a][0][b] != splits[b][1][a] for a in splits for b in splits)


def _deserted(calls: dict[int, str], absent: list[int], snapshots: Dumps) -> Mismatch:
    for rank in absent:
        recent = [record for record in snapshots[rank].traffic.recent if record.call == snapshots[rank].call]
        calls[rank] = "returned without it" + (f"; its last was {recent[-1]}" if recent else "")
    return Mismatch("A rank returned without an operation that its peers issued", dict(sorted(calls.items())))
