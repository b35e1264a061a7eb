"""Deciding whether a call is healthy. Nothing here waits or reads a clock: the supervisor brings facts and the time.

Heartbeats say only whether a closer look is due. That look is a dump of every rank's flight recorder.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from raypar.comm.records import BALANCE_MODULUS
from raypar.coordinator.diagnosis import mismatches
from raypar.coordinator.diagnosis.mismatches import Mismatch
from raypar.coordinator.diagnosis.root_causes import describe_wait
from raypar.coordinator.diagnosis.wait_graph import Dumps, WaitGraph
from raypar.protocol.calls import CallId
from raypar.protocol.commands import KEEPALIVE_SECONDS, Heartbeat
from raypar.protocol.options import LaunchOptions
from raypar.util.messages import name_ranks

BRIEF_SECONDS = 0.05  # A rank that has waited for less counts as at work.
STALL_SECONDS = 1.0  # All ranks may wait at once for this long, in a large collective or for their GPUs.
DEADLOCK_SECONDS = 0.05  # Snapshots are not of one instant, so a deadlock must be seen twice, this far apart.
DEVICE_SECONDS = 2.0  # Operations on different CUDA streams may only seem to wait for each other, while a GPU is busy.
_SEE_STACKS = "world.stacks() shows where every rank is."


class Raised(NamedTuple):
    """An exception has ended the call on some rank."""


class InDebugger(NamedTuple):
    """Some rank is held in the debugger, so nothing else counts."""


class Late(NamedTuple):
    """These ranks have been waited for longer than an operation's timeout."""

    ranks: Sequence[int]
    what: str


class LinkTimeout(NamedTuple):
    """A rank has waited too long for another world."""

    rank: int
    what: str


class Frozen(NamedTuple):
    """These ranks have shown no sign of life for too long."""

    ranks: Sequence[int]


class Slow(NamedTuple):
    """The call goes on, but its caller is to be warned."""

    subject: Hashable  # Each is warned of once.
    warning: str


CallFinding = InDebugger | Raised | Mismatch | Late | LinkTimeout | Frozen | Slow | None


def has_succeeded(call: CallId, heartbeats: Sequence[Heartbeat]) -> bool:
    """Whether all ranks have returned from the call, and every collective has met its match."""
    returned = all(heartbeat.has_left(call) and not heartbeat.failed for heartbeat in heartbeats)
    return returned and sum(heartbeat.balance for heartbeat in heartbeats) % BALANCE_MODULUS == 0


def looks_stuck(call: CallId, heartbeats: Sequence[Heartbeat]) -> bool:
    """Whether a call that has not succeeded deserves a dump.

    While any rank is at work, it is normal for the others to wait.
    """
    in_call = [heartbeat for heartbeat in heartbeats if heartbeat.call == call]
    if any(heartbeat.failed or heartbeat.overdue for heartbeat in in_call):
        return True
    running = [heartbeat for heartbeat in in_call if heartbeat.running]
    if len(in_call) < len(heartbeats) or any(heartbeat.stalled_for < BRIEF_SECONDS for heartbeat in running):
        return False
    some_returned = len(running) < len(in_call)
    return some_returned or min(heartbeat.stalled_for for heartbeat in running) > STALL_SECONDS


class CallMonitor:
    """What the coordinator remembers of one call from one poll to the next."""

    def __init__(self, call: CallId, options: LaunchOptions, now: float) -> None:
        self.call = call
        self._options = options
        self._since = now
        self._stuck_since: float | None = None
        self._next_dump = now
        self._deadlock: tuple[Hashable, float] | None = None  # What was seen, and first when.
        self._warned: Hashable = None
        self._held_at = -math.inf

    def hold(self, at: float) -> None:
        """Somebody was in the debugger at that time. Waits count only from then."""
        self._held_at = max(self._held_at, at)

    def has_missed_heartbeats(self, heartbeat: Heartbeat, heard_at: float, now: float) -> bool:
        allowed = 2 * (KEEPALIVE_SECONDS + self._options.heartbeat_seconds)
        return not heartbeat.has_left(self.call) and now - max(heard_at, self._since) > allowed

    def is_dump_due(self, heartbeats: Sequence[Heartbeat], silences: Mapping[int, float], now: float) -> bool:
        """Whether to fetch the ranks' flight recorders now.

        The longer a call looks stuck without a finding, the rarer the dumps.
        """
        if any(heartbeat.stopped and heartbeat.call == self.call for heartbeat in heartbeats):
            return True
        is_silent = any(seconds > self._options.patience for seconds in silences.values())
        if not (is_silent or looks_stuck(self.call, heartbeats)):
            self._stuck_since = None
            return False
        if self._stuck_since is None:
            self._stuck_since = now
        elif now < self._next_dump:
            return False
        self._next_dump = now + min((now - self._stuck_since) / 4, 10 * self._options.heartbeat_seconds)
        return True

    def diagnose(self, snapshots: Dumps, silences: Mapping[int, float], now: float) -> CallFinding:
        """Find from a dump what is wrong with the call, if anything is."""
        if any(dump.stopped for dump in snapshots.values()):
            self.hold(now)
            return InDebugger()
        if any(dump.failure for dump in snapshots.values()):
            return Raised()
        if mismatch := mismatches.disagreement(snapshots):
            return mismatch
        graph = WaitGraph(snapshots)
        finding = (
            mismatches.desertion(snapshots, graph)
            or self._lasting_deadlock(graph, now)
            or lateness(graph, silences, self._options, now - self._held_at)
        )
        if isinstance(finding, Slow):
            if finding.subject == self._warned:
                return None
            self._warned = finding.subject
        return finding

    def _lasting_deadlock(self, graph: WaitGraph, now: float) -> Mismatch | None:
        """Return a deadlock once it has been seen unchanged for long enough."""
        found = graph.deadlock()
        if found is None or self._deadlock is None or self._deadlock[0] != found.state:
            self._deadlock = (found.state, now) if found else None
            return None
        seconds = DEADLOCK_SECONDS
        if any(graph.snapshots[rank].has_helpers for rank in found.ranks):
            seconds = self._options.patience  # Another thread of a waiting rank may yet issue what the others wait for.
        elif found.on_device:
            seconds = DEVICE_SECONDS
        return mismatches.deadlocked(found) if now - self._deadlock[1] > seconds else None


def lateness(
    graph: WaitGraph, silences: Mapping[int, float], options: LaunchOptions, most: float = math.inf
) -> CallFinding:
    """A timeout if one is due, or else what deserves a warning. No wait counts as longer than `most` seconds."""
    waits = [wait if wait.seconds < most else wait._replace(seconds=most) for wait in graph.waits()]
    if overdue := [wait for wait in waits if wait.seconds > wait.record.timeout]:
        wait = max(overdue, key=lambda wait: (wait.misses_a_peer, wait.seconds))
        late = graph.laggards(wait)
        members = wait.record.group.members
        silent = [rank for rank in members if rank not in graph.snapshots]
        return Late(late or silent or members, describe_wait(wait, late))
    for rank, snapshot in graph.snapshots.items():
        if snapshot.link_wait and (seconds := min(snapshot.link_wait[1], most)) > options.patience:
            what = (
                f"Rank {rank} has waited {seconds:.0f} s in {snapshot.link_wait[0]}. Both worlds must use a link at the "
                "same time: submit() on one, and then call the other."
            )
            return LinkTimeout(rank, what) if seconds > options.collective_timeout else Slow("link", what)
    if frozen := [rank for rank, seconds in silences.items() if seconds > options.collective_timeout]:
        return Frozen(frozen)
    longest = max(waits, key=lambda wait: wait.seconds, default=None)
    if longest is not None and longest.seconds > options.patience:
        operation_id = longest.record.lane, longest.record.call, longest.record.seq
        return Slow(operation_id, f"{describe_wait(longest, graph.laggards(longest))} {_SEE_STACKS}")
    if quiet := [rank for rank, seconds in silences.items() if seconds > options.patience]:
        return Slow(quiet[0], f"No sign of life from {name_ranks(quiet)} for {silences[quiet[0]]:.0f} s. {_SEE_STACKS}")
    return None
