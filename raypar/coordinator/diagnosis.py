"""Finding out from the ranks' records why a call does not end. Pure functions: no Ray, no clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from raypar.comm.records import Lane, Record, Tally
from raypar.protocol.calls import Snapshot

# The snapshots of those ranks that answered and have started the call.
Snapshots = Mapping[int, Snapshot]

BATCH_HINT = " On NCCL, sends and receives that must make progress together go in one batch_isend_irecv."


class Mismatch(NamedTuple):
    headline: str
    calls: dict[int, str]
    hint: str = ""


class Deadlock(NamedTuple):
    mismatch: Mismatch
    state: Hashable  # Equal between two looks only if none of those ranks has moved.
    on_device: bool


class Wait(NamedTuple):
    rank: int
    record: Record
    missing: list[int]
    seconds: float


def disagreement(snapshots: Snapshots) -> Mismatch | None:
    """Find ranks that issued different things in the same place of the same lane."""
    unsure = _side_lanes(snapshots)
    places: defaultdict[tuple[Lane, Hashable, int], dict[int, Record]] = defaultdict(dict)
    for rank, snapshot in snapshots.items():
        for record in (*snapshot.traffic.recent, *snapshot.traffic.pending):
            if record.seq and record.call == snapshot.ticket and record.lane not in unsure:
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


def desertion(snapshots: Snapshots) -> Mismatch | None:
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
            senders = record.partners(rank)
            if not record.seq and not record.side_thread and returned.issuperset(senders):
                if not _missing(rank, record, snapshots):
                    continue  # Its message is on the way.
                return _deserted({rank: f"called {record}"}, senders, snapshots)
    return None


def deadlock(snapshots: Snapshots) -> Deadlock | None:
    """Find ranks that each wait for another of them. The snapshots are not of one instant, so this must be seen twice."""
    blocked = {rank: record for rank, snapshot in snapshots.items() if (record := _blocked_on(snapshot))}
    needs = {rank: set(_missing(rank, record, snapshots)) for rank, record in blocked.items()}
    returned = {rank for rank, snapshot in snapshots.items() if not snapshot.running}
    stuck = set(blocked)
    while True:
        # A receive from any source is stuck when all its senders are; anything else, when one of its peers is.
        held = {
            rank for rank in stuck if needs[rank] & stuck and (blocked[rank].seq or needs[rank] <= stuck | returned)
        }
        if held == stuck:
            break
        stuck = held
    if not stuck:
        return None
    calls = {rank: f"waited in {blocked[rank]}" for rank in sorted(stuck)}
    state = tuple((rank, blocked[rank].started, blocked[rank].waited or snapshots[rank].cpu_time) for rank in calls)
    on_device = all(blocked[rank].on_device for rank in stuck)
    hint = BATCH_HINT if on_device and all(blocked[rank].is_message for rank in stuck) else ""
    return Deadlock(Mismatch("Ranks wait for each other in different operations", calls, hint), state, on_device)


def waits(snapshots: Snapshots) -> Iterator[Wait]:
    """Every operation that is being waited for, with the ranks that have not reached it."""
    for rank, snapshot in snapshots.items():
        for record in snapshot.traffic.pending if snapshot.running else ():
            if record.waited or not record.is_message:  # A receive may be posted long before it is needed.
                yield Wait(rank, record, _missing(rank, record, snapshots), snapshot.traffic.now - record.started)


def laggards(wait: Wait, snapshots: Snapshots) -> list[int]:
    """Follow a wait through ranks that are waiting themselves, to those that hold everyone up."""
    seen, frontier, found = {wait.rank}, list(wait.missing), []
    while frontier:
        rank = frontier.pop()
        if rank not in seen:
            seen.add(rank)
            record = _blocked_on(snapshots[rank]) if rank in snapshots else None
            further = _missing(rank, record, snapshots) if record else []
            frontier += further
            found += [] if further else [rank]
    return sorted(found or wait.missing)


def _missing(rank: int, record: Record, snapshots: Snapshots) -> list[int]:
    partners = record.partners(rank)
    if record.seq:
        return [peer for peer in partners if peer not in snapshots or not _has_reached(snapshots[peer], record)]
    lanes = {peer: record.lane._replace(source=peer) for peer in partners if peer in snapshots}
    on_the_way = any(_count(snapshots[peer], lane) > _count(snapshots[rank], lane) for peer, lane in lanes.items())
    return [] if on_the_way else partners


def _has_reached(snapshot: Snapshot, record: Record) -> bool:
    for other in snapshot.traffic.pending:
        if (other.lane, other.call, other.seq) == (record.lane, record.call, record.seq):
            return not _is_held_back(snapshot, other)
        if record.op == "send" and not other.seq and other.lane == record.lane._replace(source=None):
            return True
    return record.call != snapshot.ticket or _count(snapshot, record.lane) >= record.seq


def _is_held_back(snapshot: Snapshot, record: Record) -> bool:
    """On a GPU the host runs ahead, so an operation may have been issued and yet not be reached."""
    if not record.on_device:
        return False
    waited = _waited_for(snapshot)
    if waited is not None and waited.on_device and record.started > _waiting_since(waited):
        return True
    return _first_in_line(snapshot, record).started < record.started


def _blocked_on(snapshot: Snapshot) -> Record | None:
    waited = _waited_for(snapshot)
    return _first_in_line(snapshot, waited) if waited and waited.on_device else waited


def _first_in_line(snapshot: Snapshot, record: Record) -> Record:
    """The oldest operation on the same NCCL communicator: the group's, or for a message the pair's."""
    ends = {record.lane.source, record.lane.target}
    return next(
        each
        for each in snapshot.traffic.pending
        if each.on_device and each.lane.key == record.lane.key and {each.lane.source, each.lane.target} == ends
    )


def _waited_for(snapshot: Snapshot) -> Record | None:
    own = [record for record in snapshot.traffic.pending if snapshot.running and not record.side_thread]
    by_future = (each for each in own if each.has_future and snapshot.waits_on_futures)
    return min((each for each in own if each.waited), key=_waiting_since, default=None) or next(by_future, None)


def _waiting_since(record: Record) -> float:
    return max(record.started, record.waited_at)


def _count(snapshot: Snapshot, lane: Lane) -> int:
    tally = snapshot.traffic.tallies.get(lane)
    return tally.count if tally else 0


def _find(snapshot: Snapshot, lane: Lane, seq: int) -> Record | None:
    records = (*snapshot.traffic.pending, *snapshot.traffic.recent)
    return next((r for r in records if (r.lane, r.seq, r.call) == (lane, seq, snapshot.ticket)), None)


def _tallies(snapshots: Snapshots, unsure: set[Lane]) -> dict[Lane, dict[int, Tally]]:
    lanes: defaultdict[Lane, dict[int, Tally]] = defaultdict(dict)
    for rank, snapshot in snapshots.items():
        for lane, tally in snapshot.traffic.tallies.items():
            if lane not in unsure:
                lanes[lane][rank] = tally
    for rank, snapshot in snapshots.items():
        # A receive from any source is counted only once its message is in. Until then the send has no known match.
        for record in snapshot.traffic.pending:
            for peer in () if record.seq else record.partners(rank):
                lanes.pop(record.lane._replace(source=peer), None)
    return lanes


def _side_lanes(snapshots: Snapshots) -> set[Lane]:
    """Lanes used by a background thread. That may straddle two calls, so counts within one prove nothing."""
    traffic = [snapshot.traffic for snapshot in snapshots.values()]
    counted = {lane for each in traffic for lane, tally in each.tallies.items() if tally.side_thread}
    return counted | {record.lane for each in traffic for record in each.pending if record.side_thread}


def _splits_differ(sides: Mapping[int, Record]) -> bool:
    splits = {record.group.members.index(rank): record.splits for rank, record in sides.items() if record.splits}
    return any(splits[a][0][b] != splits[b][1][a] for a in splits for b in splits)


def _deserted(calls: dict[int, str], absent: list[int], snapshots: Snapshots) -> Mismatch:
    for rank in absent:
        recent = [each for each in snapshots[rank].traffic.recent if each.call == snapshots[rank].ticket]
        calls[rank] = "returned without it" + (f"; its last was {recent[-1]}" if recent else "")
    return Mismatch("A rank returned without an operation that its peers issued", dict(sorted(calls.items())))
