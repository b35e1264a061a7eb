"""Deciding which calls count, and when the ranks must take a snapshot or be restored. `ledger` has the result.

A call that has changed state counts once its caller has committed it here, and only then returns. Each rank knows the
last call that changed its state. So as a lease begins, a rank that is ahead of the last commit shows a call that failed
or lost its caller, and all ranks are restored.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from raypar.cluster import placement
from raypar.coordinator.state import ledger
from raypar.coordinator.state.ledger import StateSnapshot
from raypar.coordinator.state.snapshot_replication import PartHomes, SnapshotStores
from raypar.coordinator.state.world_record import WorldRecord
from raypar.errors import RayparError
from raypar.ipc.polling import wait_until_async
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import CallId, Drop, Recut, Restore, TakeSnapshot, Task, Upkeep
from raypar.protocol.registry import Recipe
from raypar.protocol.startup import RankInfo
from raypar.protocol.state import (
    LogEntry,
    PartSource,
    Position,
    Receipt,
    RestorePlan,
    SnapshotPart,
    SnapshotPlan,
    Verdict,
)

COMMIT_SECONDS = 2.0  # How long the next holder of the lease waits for the last one to commit its call.
NO_CALL = CallId(0, 0)

log = logging.getLogger(__name__)


class Commits:
    """Commits the calls, snapshots and restores of one worker group."""

    def __init__(
        self,
        record: WorldRecord,
        snapshot_stores: SnapshotStores,
        lock: asyncio.Lock,
        group: int,
        infos: Sequence[RankInfo],
        elastic: bool,
    ) -> None:
        """All of a world's groups share the `lock`, so a commit that has begun ends before the next group reads the log.

        In an `elastic` world, the layout may change with no snapshot first.
        """
        self.refusals: dict[Geometry, str] = {}  # Why the state could not be mapped to these targets.
        self.target: Geometry | None = None  # The next snapshot is wanted for a move to this layout.
        self.is_restored = False
        self._lock = lock
        self._layout = record.layout
        self._group: int | None = group  # None once it has ended.
        self._record = record
        self._ledger = record.ledger
        self._snapshot_stores = snapshot_stores
        self._infos = infos
        self._elastic = elastic
        self._fence = group << 32  # Calls of earlier leases no longer count.
        self._committed = NO_CALL
        self._pending: LogEntry | None = None
        self._holder = ""
        self._on_target: Callable[[], None] = lambda: None
        self._target_since = 0
        self._homes: asyncio.Task[dict[str, PartHomes]] | None = None
        self._positions: Sequence[Position] = ()
        self._sources: list[PartSource] = []
        self._loggable: LogEntry | None = None  # The pending call with its tasks, if the log could hold it.
        self._copying: asyncio.Task[None] | None = None  # A snapshot that is on its way to the second nodes.
        self._failures = 0  # Of restores, since the last that has worked or has cost an object.
        self._culprit: tuple[int, str] | None = None  # The rank on which the last has failed for good, and why.
        self._is_inexact = False  # The log's digests are not those of the state as it was restored.

    def close(self) -> None:
        """Refuse all further commits, since the worker group has ended."""
        self._group = None
        self._stop_copying()

    def restore_failed(self, rank: int, why: str) -> bool:
        """Count a failed restore.

        Returns whether to try again. After a second failure, that is without the object at which it came.
        """
        self._failures += 1
        self._culprit = (rank, why) if self._failures == 2 else None
        self._failures %= 3
        return self._failures > 0

    def want_snapshot(self, target: Geometry, then: Callable[[], None]) -> None:
        """Call `then` as soon as a snapshot shows that the state can be mapped to `target`, before any other call."""
        self.target = target
        self._on_target = then
        self._target_since = self._fence

    async def upkeep_for(
        self, caller: str, lease: int, positions: Sequence[Position], last_failed: CallId | None
    ) -> Upkeep | None:
        """As a lease begins, decide from where the ranks stand whether they must first be restored, or take a snapshot."""
        changed = max((position.changed_in or NO_CALL for position in positions), default=NO_CALL)

        async def is_settled() -> bool:
            return changed <= max(self._committed, self._pending.call if self._pending else NO_CALL)

        if caller != self._holder and changed > (last_failed or NO_CALL):
            await wait_until_async(is_settled, COMMIT_SECONDS, longest_pause=0.005)
        self._holder = caller
        async with self._lock:
            if self._pending is not None and self._pending.call <= (last_failed or NO_CALL):
                self._pending = None  # Its snapshot has failed.
            if last_failed is not None and last_failed.lease > self._target_since:
                self.target = None
            self._positions = positions
            self._fence = max(self._fence, lease)
            await self._give_up()
            if await is_settled() and not self._missing() and not self._missing_links():
                self.is_restored = True
                return self._snapshot_if_owed()
            self._pending = None
            self._stop_copying()
            await self._find_sources()
            return Restore()

    async def commit(self, entry: LogEntry) -> Receipt:
        """Put a call in the log, or say that it counts only after a snapshot."""
        async with self._lock:
            if (verdict := self._verdict(entry.caller, entry.call)) is not Verdict.REFUSED:
                return Receipt(verdict, self._snapshot_if_owed())  # This is a repeat, whose answer was lost.
            if self._is_too_late(entry.call):
                return Receipt(Verdict.REFUSED)
            if entry.tasks and isinstance(drop := entry.tasks[0].action, Drop) and entry.stream is None:
                self._record.forget(drop.key)  # The caller's own word of it may come after the snapshot.
            can_log = self._ledger.can_log(entry) and not self._snapshot_stores.has_lost_one
            may_wait = can_log and self._ledger.may_count_before_its_snapshot(entry)
            if not can_log or (self._ledger.is_snapshot_due(entry) and not (may_wait and self._copying)):
                self._pending, self._loggable = entry._replace(tasks=(), portable=None), entry if may_wait else None
                return Receipt(Verdict.PENDING, self._snapshot_if_owed())
            await self._log(entry)
            return Receipt(Verdict.ACCEPTED, self._snapshot_if_owed())

    async def verdict(self, caller: str, call: CallId) -> Receipt:
        async with self._lock:
            verdict = self._verdict(caller, call)
            return Receipt(verdict, self._snapshot_if_owed() if verdict is Verdict.PENDING else None)

    async def commit_restore(self, call: CallId, is_exact: bool) -> Receipt:
        async with self._lock:
            if self._is_too_late(call):
                return Receipt(Verdict.REFUSED)
            self._committed = call
            self._ledger.note_restore()
            self._failures, self._is_inexact = 0, not is_exact
            self.is_restored = True
            log.info("The stateful objects are restored, with %d calls replayed", len(self._ledger.log))
            return Receipt(Verdict.ACCEPTED, self._snapshot_if_owed())

    async def commit_snapshot(self, call: CallId, parts: Sequence[SnapshotPart]) -> Receipt:
        """Make a new snapshot the one that restores start from. The snapshot before it is kept until now."""
        async with self._lock:
            if self._is_too_late(call):
                return Receipt(Verdict.REFUSED)
            recipes = ledger.with_needs(parts[0].keys, self._recipes())
            for key, recipe in recipes.items():
                tasks, portable = await by_value(recipe.tasks, recipe.portable)
                recipes[key] = replace(recipe, tasks=tasks, portable=portable)
            snapshot = StateSnapshot(self._layout, parts, recipes)
            homes = await self._homes if self._homes else {}
            pending, loggable = self._pending, self._loggable
            is_urgent = (
                self.target is not None
                or self._snapshot_needs_refresh()
                or not any(home.second for home in homes.values())
            )
            if pending is not None and loggable is not None and loggable.call == pending.call and not is_urgent:
                await self._log(loggable)
                self._ledger.begin_interval()
                self._pending = self._loggable = self._homes = None
                self._committed = call
                self._copying = asyncio.create_task(self._adopt_once_copied(snapshot, homes, call))
                return Receipt(Verdict.ACCEPTED)
            self._snapshot_stores.has_lost_one = False
            snapshot = snapshot._replace(parts=await self._snapshot_stores.copied(parts, homes))
            if not self._is_held(snapshot) or self._is_too_late(call):
                self._snapshot_stores.has_lost_one = True
                return Receipt(Verdict.REFUSED)
            if pending is not None:
                self._ledger.accept(pending)
                self._record.registry.recipes.update({key: recipes[key] for key in self._spawned()})
            self._ledger.start_from(snapshot)
            self._pending = self._loggable = self._homes = None
            self._committed, self._is_inexact = call, False
            await self._free_the_earlier(snapshot)
            if self.target is not None and all(part.target == self.target for part in parts):
                if refusal := next((part.refusal for part in parts if part.refusal), None):
                    log.warning("%s", refusal)
                    self.refusals[self.target] = refusal
                    self.target = None
                elif self._group is not None:
                    self._on_target()
            return Receipt(Verdict.ACCEPTED)

    async def plan_snapshot(self, rank: int) -> SnapshotPlan:
        """Tell a rank which objects to store, and where."""

        async def choose_homes() -> dict[str, PartHomes]:
            nodes = await asyncio.to_thread(placement.survey)
            return await self._snapshot_stores.homes([info.node_id for info in self._infos], nodes)

        self._homes = self._homes or asyncio.create_task(choose_homes())
        homes = (await asyncio.shield(self._homes))[self._infos[rank].node_id]
        recipes = self._record.registry.recipes | self._spawned()
        keys = [key for key, recipe in recipes.items() if recipe.stateful and key not in self._record.gone]
        snapshot_store: Any = homes.snapshot_store
        portable = self._elastic or self.target is not None
        return SnapshotPlan(keys, self._infos[rank].node_id, snapshot_store, homes.room, portable, self.target)

    async def plan_restore(self, rank: int) -> RestorePlan:
        """Tell a rank which constructors to run, where its parts are, and which calls to replay."""
        record = self._record
        links = {name: record.links[name][rank] for name in self._missing_links()}
        if (snapshot := self._ledger.snapshot) is None:
            return RestorePlan(links, {}, (), record.layout, {}, (), ())
        to_build = {key for key in ledger.with_needs(self._missing(), snapshot.recipes) if self._is_missing(key)}
        objects = {
            key: recipe.task_for(rank, record.layout) if key in to_build else None
            for key, recipe in snapshot.recipes.items()
            if key not in self._ledger.lost
        }
        ranks = (
            record.layout.group_of(rank, "dp", "cp") if snapshot.layout == record.layout else range(len(self._sources))
        )
        living = {key for key, recipe in record.registry.recipes.items() if not recipe.dropped} - record.gone.keys()
        drop = to_build - snapshot.keys - living
        arguments = {need for key in to_build for need in snapshot.recipes[key].needs}
        steps = self._ledger.steps(rank, record.layout)
        home: Any = await self._snapshot_stores.on(self._infos[rank].node_id)
        sources = {rank: self._sources[rank] for rank in ranks}
        return RestorePlan(links, objects, arguments, snapshot.layout, sources, steps, drop, home)

    async def _log(self, entry: LogEntry) -> None:
        tasks, portable = await by_value(entry.tasks, entry.portable)
        entry = entry._replace(tasks=tasks, portable=portable)
        self._ledger.add(entry)
        self._committed = entry.call
        await self._snapshot_stores.back_up(self._record, entry)

    async def _adopt_once_copied(
        self, snapshot: StateSnapshot, homes: Mapping[str, PartHomes], taken_in: CallId
    ) -> None:
        """Copy a snapshot to the second nodes, and then switch to it.

        Calls go on meanwhile, on the earlier snapshot and its log.
        """
        snapshot = snapshot._replace(parts=await self._snapshot_stores.copied(snapshot.parts, homes))
        async with self._lock:
            self._copying = None
            if self._is_held(snapshot) and self._ledger.snapshot is not None and not self._snapshot_stores.has_lost_one:
                self._ledger.catch_up(snapshot, taken_in)
                await self._free_the_earlier(snapshot)

    def _stop_copying(self) -> None:
        if self._copying is not None:
            self._copying.cancel()
            self._copying = None
            self._ledger.seconds = math.inf  # So that the next call brings another snapshot.

    def _is_held(self, snapshot: StateSnapshot) -> bool:
        return all(any(node in self._snapshot_stores.by_node for node in part.nodes) for part in snapshot.parts)

    async def _free_the_earlier(self, snapshot: StateSnapshot) -> None:
        """Back up the record, and free the chunks that the new snapshot does not use."""
        nodes = {node for part in snapshot.parts for node in part.nodes}
        self._snapshot_stores.has_lost_one |= not nodes <= self._snapshot_stores.by_node.keys()
        await self._snapshot_stores.back_up(self._record)
        await self._snapshot_stores.keep_only(self._chunks())
        if not self._record.links:  # Any snapshot store may be serving their store.
            self._snapshot_stores.end_all_but(nodes)
        size = sum(sum(part.chunks.values()) for part in snapshot.parts)
        log.debug("A snapshot of %d bytes took %.3f s", size, snapshot.parts[0].seconds)

    async def _give_up(self) -> None:
        """Declare lost the objects at which a restore has failed twice."""
        (rank, why), self._culprit = self._culprit or (None, ""), None
        if rank is not None and (stuck := self._positions[rank].stuck) and self._record.give_up(stuck, why):
            self._failures = 0
            await self._snapshot_stores.back_up(self._record)

    def _snapshot_needs_refresh(self) -> bool:
        """Whether the snapshot must be replaced before another call counts."""
        if (snapshot := self._ledger.snapshot) is None:
            return False
        is_outdated = self._snapshot_stores.has_lost_one or self._is_inexact or bool(self._ledger.lost)
        return is_outdated or snapshot.layout != self._record.layout

    def _is_too_late(self, call: CallId) -> bool:
        """Whether a call was made under a lease that no longer counts.

        Groups' ids wrap around, so only the leases of one group are in order.
        """
        return call.lease >> 32 != self._group or call.lease < self._fence

    def _snapshot_if_owed(self) -> Upkeep | None:
        if self._pending is None and self.target is None and not self._snapshot_needs_refresh():
            return None
        self._stop_copying()
        self._homes = None
        return TakeSnapshot()

    def _verdict(self, caller: str, call: CallId) -> Verdict:
        if self._ledger.last_calls.get(caller) == call:
            return Verdict.ACCEPTED
        return Verdict.PENDING if self._pending is not None and self._pending.call == call else Verdict.REFUSED

    def _recipes(self) -> dict[str, Recipe]:
        earlier = self._ledger.snapshot.recipes if self._ledger.snapshot else {}
        return {**earlier, **self._record.registry.recipes, **earlier, **self._spawned()}

    def _spawned(self) -> dict[str, Recipe]:
        return dict([self._pending.spawned] if self._pending and self._pending.spawned else ())

    def _is_missing(self, key: str) -> bool:
        return any(key not in position.keys for position in self._positions)

    def _missing(self) -> list[str]:
        """List the snapshot's objects that some rank does not have."""
        return list(
            filter(self._is_missing, self._ledger.snapshot.keys - self._ledger.lost if self._ledger.snapshot else ())
        )

    def _missing_links(self) -> list[str]:
        links = [name for name, tasks in self._record.links.items() if tasks[0].layout == str(self._record.layout)]
        return [name for name in links if any(name not in position.links for position in self._positions)]

    def _chunks(self) -> set[str]:
        return {name for part in (self._ledger.snapshot.parts if self._ledger.snapshot else ()) for name in part.chunks}

    async def _find_sources(self) -> None:
        """Choose the store from which each part of the snapshot is to be read.

        This also frees what a failed snapshot has left. If a part is lost, so are all the stateful objects.
        """
        if (snapshot := self._ledger.snapshot) is None:
            await self._snapshot_stores.keep_only(())
            return
        held = await self._snapshot_stores.keep_only(self._chunks())
        self._sources = []
        for rank, part in enumerate(snapshot.parts):
            nodes = [node for node in part.nodes if part.chunks.keys() <= held.get(node, set())]
            self._snapshot_stores.has_lost_one |= len(nodes) < len(part.nodes)
            if not nodes and any(node in self._snapshot_stores.by_node and node not in held for node in part.nodes):
                raise RayparError(
                    f"The actor that keeps rank {rank}'s part of the snapshot does not answer, though Ray has not "
                    "reported it dead. Nothing is lost yet. The next call will ask it again."
                )
            if not nodes:
                self._record.lose_state(f"every actor that kept rank {rank}'s part of the snapshot has died")
                await self._snapshot_stores.back_up(self._record)
                return
            near = self._infos[rank].node_id if rank < len(self._infos) else None
            snapshot_store: Any = self._snapshot_stores.by_node[near if near in nodes else nodes[0]]
            self._sources.append(PartSource(part.contents, part.chunks[part.contents], snapshot_store))


async def by_value(tasks: Sequence[Task], portable: Task | None) -> tuple[list[Task], Task | None]:
    """Replace the object refs among a call's arguments by their values.

    Large arguments belong to the process that put them in the object store, and would be lost with it.
    """
    values: dict[Any, Any] = {}

    async def value_of(argument: Any) -> Any:
        if isinstance(argument, Recut):
            return argument._replace(shares=[await value_of(share) for share in argument.shares])
        if isinstance(argument, ray.ObjectRef) and argument not in values:
            values[argument] = await argument
        return values[argument] if isinstance(argument, ray.ObjectRef) else argument

    async def own(task: Task) -> Task:
        return task._replace(arguments=[await value_of(argument) for argument in task.arguments])

    return [await own(task) for task in tasks], portable and await own(portable)
