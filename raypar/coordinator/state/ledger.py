"""The committed state of a world's stateful objects, as a snapshot and the calls since, and what follows from it.

Nothing here waits or sends.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Access, CallId, Drop, StartStream, Task
from raypar.protocol.registry import Recipe
from raypar.protocol.state import LogEntry, ReplayStep, SnapshotPart

MOST_ENTRIES = 10_000
MOST_BYTES = 256 << 20
MOST_CALLERS = 1024
MOST_PUT_OFF = 64  # Calls, for which a snapshot waits for a backward pass.
SNAPSHOT_SHARE = 0.015  # Of the time that calls take.
LEAST_SNAPSHOT_SECONDS = 0.01  # The calls that it takes, beside the ranks' own work.


class StateSnapshot(NamedTuple):
    """The state of all stateful objects at one moment, by where its parts are kept."""

    layout: Geometry
    parts: Sequence[SnapshotPart]  # By rank.
    recipes: Mapping[str, Recipe]  # Of its objects and their constructors' arguments, in the order of spawning.

    @property
    def keys(self) -> frozenset[str]:
        return self.parts[0].keys


@dataclass
class Ledger:
    """The latest snapshot, and the log of the calls that have counted since."""

    snapshot: StateSnapshot | None = None
    log: list[LogEntry] = field(default_factory=list)
    streams: set[str] = field(default_factory=set)  # The open ones whose start is in the log.
    last_calls: dict[str, CallId] = field(default_factory=dict)  # Each caller's latest that was accepted.
    size: int = 0  # Of the log, in bytes.
    calls: Counter[str] = field(default_factory=Counter)  # By object: those in the log that may have changed it.
    seconds: float = 0.0  # The time of the logged calls, apart from those on objects with `every`.
    since_restore: float = 0.0  # The seconds that calls have taken since the last restore,
    between_restores: float = math.inf  # and between that and the one before.
    lost: set[str] = field(default_factory=set)  # The snapshot's objects that could not be restored.

    def can_log(self, entry: LogEntry) -> bool:
        """Whether a replay could repeat this call. If not, only a snapshot can hold what the call did."""
        if self.snapshot is None or entry.spawned is not None:
            return False
        if entry.access is not Access.WRITE:
            return True
        is_whole = entry.stream is None or entry.stream in self.streams or _is(entry, StartStream)
        return bool(entry.tasks) and is_whole

    def is_full(self, entry: LogEntry) -> bool:
        return len(self.log) >= MOST_ENTRIES or self.size + entry.size > MOST_BYTES

    def may_count_before_its_snapshot(self, entry: LogEntry) -> bool:
        """Whether the log can hold this call, for which a snapshot is due, until that is on a second node."""
        return self.can_log(entry) and not self.is_full(entry) and entry.stream is None and not _is(entry, Drop)

    def is_snapshot_due(self, entry: LogEntry) -> bool:
        """Whether a snapshot is to follow this call.

        A generator cannot be copied, so while a stream is open only the log's bounds bring a snapshot about.
        """
        assert self.snapshot is not None
        if self.is_full(entry):
            return True
        is_open = entry.stream is not None and not _is(entry, Drop)
        if is_open or self.streams - {entry.stream}:
            return False
        if entry.awaits_backward and sum(entry.awaits_backward for entry in self.log[-MOST_PUT_OFF:]) < MOST_PUT_OFF:
            return False
        written = entry.objects if entry.access is Access.WRITE else frozenset()
        if entry.stream is None and _is(entry, Drop):
            return True  # Only a snapshot without the object frees it.
        if any(self.calls[key] + (key in written) >= every for key, every in self._intervals().items()):
            return True
        return self.seconds + self._timed(entry) >= self.interval()

    def interval(self) -> float:
        """The seconds of calls between snapshots. While restores are frequent, that is Young's optimum."""
        assert self.snapshot is not None
        cost = max(part.seconds for part in self.snapshot.parts) + LEAST_SNAPSHOT_SECONDS
        return min(cost / SNAPSHOT_SHARE, math.sqrt(2 * cost * max(self.between_restores, self.since_restore)))

    def note_restore(self) -> None:
        self.between_restores, self.since_restore = self.since_restore, 0.0

    def add(self, entry: LogEntry) -> None:
        """Put a committed call in the log."""
        self.accept(entry)
        self.seconds += self._timed(entry)
        self.calls.update(entry.objects if entry.access is Access.WRITE else ())
        if entry.stream is not None and _is(entry, StartStream):
            self.streams.add(entry.stream)
        if entry.stream is not None and entry.stream not in self.streams:
            entry = _without_tasks(entry)
        self._append(entry)
        if entry.stream in self.streams and (_is(entry, Drop) or not entry.tasks):
            self.streams.remove(entry.stream)
            if entry.access is Access.READ:  # Its steps were needed only to resume it.
                entries, self.log, self.size = self.log, [], 0
                for logged in entries:
                    self._append(_without_tasks(logged) if logged.stream == entry.stream else logged)

    def accept(self, entry: LogEntry) -> None:
        """Note that a call counts, whether or not the log holds it."""
        self.since_restore += entry.seconds
        self.last_calls.pop(entry.caller, None)
        self.last_calls[entry.caller] = entry.call
        if len(self.last_calls) > MOST_CALLERS:
            del self.last_calls[next(iter(self.last_calls))]

    def start_from(self, snapshot: StateSnapshot | None) -> None:
        """Begin an empty log after this snapshot."""
        self.snapshot = snapshot if snapshot and snapshot.keys else None
        self.log = []
        self.streams = set()
        self.lost = set()
        self.size = 0
        self.begin_interval()

    def begin_interval(self) -> None:
        self.calls = Counter()
        self.seconds = 0.0

    def catch_up(self, snapshot: StateSnapshot, taken_in: CallId) -> None:
        """Go on from a snapshot that calls have followed while it was being copied."""
        self.snapshot = snapshot
        self.log = [
            entry for entry in self.log if entry.call.lease >> 32 == taken_in.lease >> 32 and entry.call > taken_in
        ]
        self.size = sum(entry.size for entry in self.log)

    def steps(self, rank: int, layout: Geometry) -> list[ReplayStep]:
        """Return one rank's part of the log, for a replay under `layout`.

        Under another layout nothing is compared, and only the replicas that stay as they were get their generators.
        """
        assert self.snapshot is not None
        old = self.snapshot.layout
        at = layout.coords(rank)
        own = same = rank if layout == old else -1
        if self.log and at.dp < old.dp and (old.tp, old.cp, old.pp) == (layout.tp, layout.cp, layout.pp):
            same = old.ranks(tp=at.tp, cp=at.cp, dp=at.dp, pp=at.pp)[0]
        return [
            ReplayStep(
                task_for(entry.tasks, entry.portable, rank, layout, old)
                if entry.tasks and not entry.objects & self.lost
                else None,
                entry.objects,
                entry.rng_state_before.get(own, b""),
                entry.rng_state.get(same, b""),
                entry.digests.get(own, b""),
            )
            for entry in self.log
        ]

    def _append(self, entry: LogEntry) -> None:
        """Add an entry. Consecutive ones that only change the generators become one."""
        if not entry.tasks and self.log and not self.log[-1].tasks:
            entry = entry._replace(rng_state={**self.log.pop().rng_state, **entry.rng_state})
        if entry.tasks or entry.rng_state:
            self.log.append(entry)
            self.size += entry.size

    def _intervals(self) -> dict[str, int]:
        recipes = self.snapshot.recipes.items() if self.snapshot else ()
        return {key: recipe.stateful.every for key, recipe in recipes if recipe.stateful and recipe.stateful.every}

    def _timed(self, entry: LogEntry) -> float:
        return entry.seconds if entry.access is Access.WRITE and entry.objects - self._intervals().keys() else 0.0


def task_for(tasks: Sequence[Task], portable: Task | None, rank: int, layout: Geometry, old: Geometry) -> Task:
    """One rank's part under `layout` of a call that was made under `old`."""
    if layout == old:
        return tasks[rank]
    assert portable is not None
    return portable._replace(layout=str(layout))


def with_needs(keys: Iterable[str], recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """These recipes, and those of all the objects that their constructors take, in the order of spawning."""
    needed = set(keys)
    for key, recipe in reversed(list(recipes.items())):
        if key in needed:
            needed |= recipe.needs
    return {key: recipe for key, recipe in recipes.items() if key in needed}


def obstacle(recipes: Collection[Recipe]) -> str | None:
    """Why these objects cannot be built under another layout, if they cannot."""
    why = "was spawned with per_rank values or through with_layout, so it needs its layout"
    return next((f"{recipe.name} {why}" for recipe in recipes if recipe.portable is None), None)


def _is(entry: LogEntry, kind: type) -> bool:
    return any(isinstance(task.action, kind) for task in entry.tasks)


def _without_tasks(entry: LogEntry) -> LogEntry:
    return entry._replace(tasks=(), portable=None, size=0)
