"""Who waits for whom, from the ranks' flight recorders. The work is linear in the number of ranks and records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from raypar.comm.records import Lane, OpRecord
from raypar.protocol.commands import RecorderDump

Dumps = Mapping[int, RecorderDump]  # Of those ranks that answered and have started the call.
OperationKey = tuple[Lane, Hashable, int]  # A lane, a call and a place in it: equal on all sides of one operation.


class Wait(NamedTuple):
    """One rank's wait in one operation."""

    rank: int
    record: OpRecord
    absent: frozenset[int]  # The ranks that have not reached it. On a GPU, that may include `rank` itself.
    seconds: float

    @property
    def missing(self) -> list[int]:
        return sorted(self.absent - {self.rank})

    @property
    def misses_a_peer(self) -> bool:
        return len(self.absent) > (self.rank in self.absent)


class Deadlock(NamedTuple):
    """Ranks that each wait for another of them."""

    ranks: dict[int, OpRecord]  # Each with the operation that it is blocked in.
    state: Hashable  # Equal between two dumps only if none of those ranks has moved.
    on_device: bool


class _Need(NamedTuple):
    """Whom a blocked rank needs: all of these ranks, or for a receive from any source one of them."""

    ranks: frozenset[int]
    any_one: bool


class WaitGraph:
    """Answers, from one dump, which ranks each open operation lacks."""

    def __init__(self, snapshots: Dumps) -> None:
        self.snapshots = snapshots
        self._ranks = {rank: _Pending(snapshot) for rank, snapshot in snapshots.items()}
        self._absent: dict[Hashable, frozenset[int]] = {}  # All sides of a collective share one entry.

    def absent(self, rank: int, record: OpRecord) -> frozenset[int]:
        """The ranks that have not reached an operation of this rank's."""
        key = (_operation(record), rank if record.is_message else None)
        if key not in self._absent:
            self._absent[key] = frozenset(self._find_absent(rank, record))
        return self._absent[key]

    def waits(self) -> Iterator[Wait]:
        """Every operation that is being waited for."""
        for rank, snapshot in self.snapshots.items():
            for record in snapshot.traffic.pending if snapshot.running else ():
                if record.waited or not record.is_message:  # A receive may be posted long before it is needed.
                    yield Wait(rank, record, self.absent(rank, record), snapshot.traffic.now - record.started)

    def laggards(self, wait: Wait) -> list[int]:
        """Follow a wait through ranks that are waiting themselves, to those that hold everyone up."""
        found = []
        seen = {wait.rank}
        followed: set[frozenset[int]] = set()
        frontier = wait.missing
        while frontier:
            rank = frontier.pop()
            if rank in seen:
                continue
            seen.add(rank)
            record = self._ranks[rank].blocked_in if rank in self._ranks else None
            further = self.absent(rank, record) if record else frozenset()
            if not further:
                found.append(rank)
            elif further not in followed:
                followed.add(further)
                frontier += further
        return sorted(found) or wait.missing

    def deadlock(self) -> Deadlock | None:
        """Find the ranks that each wait for another of them."""
        blocked = {rank: pending.blocked_in for rank, pending in self._ranks.items() if pending.blocked_in}
        needs = {rank: _Need(self.absent(rank, record), any_one=not record.seq) for rank, record in blocked.items()}
        returned = {rank for rank, snapshot in self.snapshots.items() if not snapshot.running}
        stuck = {rank: blocked[rank] for rank in sorted(_never_released(needs, returned))}
        if not stuck:
            return None
        # A rank that waits on futures may be computing in between, which its CPU time shows.
        state = tuple(
            (rank, record.started, record.waited or self.snapshots[rank].cpu_time) for rank, record in stuck.items()
        )
        return Deadlock(stuck, state, all(record.on_device for record in stuck.values()))

    def _find_absent(self, rank: int, record: OpRecord) -> list[int]:
        if record.seq:
            sides = record.partners(rank) if record.is_message else record.group.members
            return [side for side in sides if side not in self._ranks or not self._ranks[side].has_reached(record)]
        # A receive from any source lacks nobody once some rank has sent more than this one has received from it.
        senders = record.partners(rank)
        for sender in senders:
            lane = record.lane._replace(source=sender)
            if sender in self._ranks and self._ranks[sender].count(lane) > self._ranks[rank].count(lane):
                return []
        return senders


def _never_released(needs: Mapping[int, _Need], returned: set[int]) -> set[int]:
    """Release every blocked rank whose need can be met by ranks that are not blocked, or are released in turn."""
    stuck = set(needs)
    waiters: defaultdict[_Need, list[int]] = defaultdict(list)
    for rank, need in needs.items():
        waiters[need].append(rank)
    needed_by: defaultdict[int, list[_Need]] = defaultdict(list)
    blockers: dict[_Need, int] = {}  # How many of a need's ranks are stuck.
    for need in waiters:
        blocked = need.ranks & stuck
        blockers[need] = len(blocked)
        for rank in blocked:
            needed_by[rank].append(need)
    met = [need for need in waiters if not blockers[need] or (need.any_one and need.ranks - stuck - returned)]
    while met:
        for rank in waiters.pop(met.pop(), ()):
            stuck.remove(rank)
            for need in needed_by[rank]:
                blockers[need] -= 1
                if not blockers[need] or need.any_one:
                    met.append(need)
    return stuck


class _Pending:
    """One rank's open operations, indexed."""

    def __init__(self, snapshot: RecorderDump) -> None:
        self._snapshot = snapshot
        self._by_operation: dict[OperationKey, OpRecord] = {}
        self._any_source: set[Lane] = set()
        self._first_on_communicator: dict[Hashable, OpRecord] = {}
        for record in snapshot.traffic.pending:
            self._by_operation.setdefault(_operation(record), record)
            if not record.seq:
                self._any_source.add(record.lane)
            if record.on_device:
                self._first_on_communicator.setdefault(_communicator(record), record)
        self._waited = waited = _waited_for(snapshot)
        self.blocked_in = self._first_on_communicator[_communicator(waited)] if waited and waited.on_device else waited

    def count(self, lane: Lane) -> int:
        tally = self._snapshot.traffic.tallies.get(lane)
        return tally.count if tally else 0

    def has_reached(self, theirs: OpRecord) -> bool:
        """Whether this rank has reached its side of an operation."""
        if own := self._by_operation.get(_operation(theirs)):
            return not self._is_held_back(own)
        if theirs.op == "send" and theirs.lane._replace(source=None) in self._any_source:
            return True
        return theirs.call != self._snapshot.call or self.count(theirs.lane) >= theirs.seq

    def _is_held_back(self, record: OpRecord) -> bool:
        """On a GPU the host runs ahead, so an operation may have been issued and yet not be reached."""
        if not record.on_device:
            return False
        if self._waited is not None and self._waited.on_device and record.started > _waiting_since(self._waited):
            return True
        return self._first_on_communicator[_communicator(record)].started < record.started


def _operation(record: OpRecord) -> OperationKey:
    return record.lane, record.call, record.seq


def _communicator(record: OpRecord) -> Hashable:
    """NCCL runs the operations of one communicator in order. That is the group's, or for a message the pair's."""
    return record.lane.key, frozenset((record.lane.source, record.lane.target))


def _waited_for(snapshot: RecorderDump) -> OpRecord | None:
    own = [record for record in snapshot.traffic.pending if snapshot.running and not record.side_thread]
    by_future = (record for record in own if record.has_future and snapshot.waits_on_futures)
    return min((record for record in own if record.waited), key=_waiting_since, default=None) or next(by_future, None)


def _waiting_since(record: OpRecord) -> float:
    return max(record.started, record.waited_at)
