"""A world's succession of worker groups: its start, restarts, replacements and moves to other layouts.

Every change ends one group and starts the next. Except in a restart, the processes that can stay do: they leave the old
group, with all its objects, and join the new one. The first caller then has them restore the stateful objects.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raypar.cluster import placement, placement_policy
from raypar.coordinator import abort
from raypar.coordinator.history import History
from raypar.coordinator.lifecycle import smaller_layouts
from raypar.coordinator.pool import Pool, WorkerProcess
from raypar.coordinator.processes import Processes
from raypar.coordinator.state import ledger
from raypar.coordinator.state.commits import Commits
from raypar.coordinator.state.snapshot_replication import SnapshotStores
from raypar.coordinator.state.world_record import WorldRecord
from raypar.coordinator.supervisor import Supervisor
from raypar.coordinator.worker_group import WorkerGroup
from raypar.errors import PlacementError, RankDied, RayparError, WorldClosed
from raypar.ipc.polling import wait_until_async
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Output
from raypar.protocol.leases import Status
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor
from raypar.rpc.actors import ray_reason
from raypar.util.messages import RESTART, headline, name_ranks

STOP_SECONDS = 30.0  # For a survivor to leave its call. An optimizer's step is not interrupted for 20.
MOST_ATTEMPTS = 3  # At a new group, if ranks die as it starts.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Starting:
    """A worker group is being started. `status` says why."""

    status: Status = Status.STARTING


@dataclass(frozen=True)
class GroupRunning:
    """A worker group takes calls."""

    supervisor: Supervisor
    commits: Commits


@dataclass(frozen=True)
class StartFailed:
    """The last start has failed, so the world has no ranks until `restart()`."""

    error: RayparError  # For later calls.
    cause: Exception


@dataclass(frozen=True)
class Closed:
    pass


class EndedGroup(NamedTuple):
    """The last worker group that has been ended, for callers whose calls were sent to it."""

    why: RayparError
    at: float
    history: History


class Lifecycle:
    """Owns a world's current worker group, and replaces it by the next."""

    def __init__(
        self, options: LaunchOptions, record: WorldRecord, snapshot_stores: SnapshotStores, coordinator: Actor[Any]
    ) -> None:
        self.record = record
        self.snapshot_stores = snapshot_stores
        self.notices: list[str] = []
        self.pool = Pool(options, self.notices.append)
        self.phase: Starting | GroupRunning | StartFailed | Closed = Starting()
        self.group: WorkerGroup | None = None  # From the start of its processes to their end.
        self.ended = EndedGroup(_restarted(), time.monotonic(), History())
        self._options = options
        self._coordinator = coordinator
        self._change: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._last_group = 0
        self._committing = asyncio.Lock()

    @property
    def options(self) -> LaunchOptions:
        return dataclasses.replace(
            self._options, layout=self.record.layout, min_dp=min(self._options.min_dp, self.record.layout.dp)
        )

    async def running(self) -> GroupRunning:
        """Return the group that takes calls. Waits for any change that is under way, or that a death is about to bring."""
        while True:
            match self.phase:
                case GroupRunning(supervisor) if self._options.heals and supervisor.group.first_death.done():
                    assert self._watcher is not None
                    await asyncio.wait([self._watcher])
                case GroupRunning():
                    return self.phase
                case StartFailed(error):
                    raise error.with_traceback(None)
                case Closed():
                    raise self.closed()
                case Starting() if self._change is None:
                    raise RayparError(f"World {self._options.name!r} is still starting.")
                case Starting() if self._change is not None:
                    await asyncio.wait([self._change])

    def start(self, why: RayparError | None = None) -> None:
        """Start a worker group.

        With new processes only. The objects are to be built again, unless the world heals from a death, `why`.
        """
        if self.record.ledger.snapshot is None:
            self.record.seed = secrets.randbits(63) if self._options.seed is None else self._options.seed
        if why is None:
            self.record.recall_unmarked()
        else:
            self.record.lose_unmarked(why)
        self._begin(Status.HEALING if why else Status.STARTING, why or _restarted(), self._start_anew)
        self.ended = self.ended._replace(at=math.inf)  # Until the old ranks are gone, a call may yet run on them.

    def move(self, layout: Geometry, reason: str) -> None:
        """Begin a move to another layout, or with the same one off the nodes that are draining. No call may be running."""
        why = RankDied(f"The world was changed: {reason}.", node="", reason=reason)
        self.record.lose_unmarked(why)
        self._begin(Status.RESIZING, why, lambda: self._regroup([layout], reason))

    async def close(self) -> dict[int, Output]:
        """End all processes. Returns what the ranks wrote as they exited."""
        group = self.group if isinstance(self.phase, GroupRunning) else None
        self._retire(Closed(), self.closed())
        if group is not None:
            await group.let_exit()
        await self._dissolve(keep=False)
        await self.pool.empty()
        return group.take_output() if group else {}

    def closed(self) -> WorldClosed:
        return WorldClosed(f"World {self._options.name!r} is closed. Launch a new one.")

    def layouts_down_from(self, layout: Geometry) -> list[Geometry]:
        """List this layout, and those that a world that shrinks may fall back on."""
        snapshot = self.record.ledger.snapshot
        if self._options.on_death != "shrink" or (snapshot and ledger.obstacle(snapshot.recipes.values())):
            return [layout]
        smaller = smaller_layouts.smaller_layouts(layout, self._options.min_dp, snapshot)
        return [candidate for candidate in (layout, *smaller) if candidate not in self.record.unfit]

    async def back_up(self) -> None:
        if self._options.heals or self.snapshot_stores.by_node:
            await self.snapshot_stores.back_up(self.record)

    def _begin(self, status: Status, why: RayparError, change: Callable[[], Awaitable[None]]) -> None:
        """End the current phase, and run `change` in the background, after any earlier one."""

        async def run(earlier: asyncio.Task[None] | None) -> None:
            if earlier is not None:
                await asyncio.wait([earlier])
            before = self.record.layout
            try:
                await change()
            except Exception as error:
                log.exception("World %r could not start", self._options.name)
                self.record.layout = before
                await self._dissolve(keep=False)
                await self.pool.empty()
                self.phase = StartFailed(_without_ranks(error, why if status is Status.HEALING else None), error)

        earlier = self._change
        self._retire(Starting(status), why)
        self._change = asyncio.create_task(run(earlier))

    def _retire(self, phase: Starting | Closed, why: RayparError) -> None:
        if self._change is not None:
            self._change.cancel()
        history = self.ended.history
        if isinstance(self.phase, GroupRunning):
            self.phase.supervisor.retire(why)
            self.phase.commits.close()
            history = self.phase.supervisor.history
        self.ended = EndedGroup(why, time.monotonic(), history)
        self.phase = phase

    async def _start_anew(self) -> None:
        layout = self.record.layout
        log.info("World %r is starting %s", self._options.name, layout)
        await self._dissolve(keep=False)
        await self.pool.empty()
        self.ended = self.ended._replace(at=time.monotonic())
        await self.pool.fill(layout.world_size, layout)
        members = _numbered(layout, self.pool.take(layout.world_size))
        await self.pool.fill(self._options.spares, layout)
        await self._start_group(members)

    async def _regroup(self, layouts: Sequence[Geometry], reason: str) -> None:
        """Go on under the first of the `layouts` that there is room for."""
        before = self.record.layout
        began = time.monotonic()
        earlier = list(self.group.processes.members) if self.group else []
        kept: dict[int, WorkerProcess] = {}
        for attempts_left in reversed(range(MOST_ATTEMPTS)):
            # If a new process has died as it started, there is no group yet, and the others are still waiting.
            waiting = {rank: process for rank, process in kept.items() if self.group is None and self.pool.has(process)}
            kept = waiting | await self._dissolve(keep=self._options.recover)
            try:
                members = await self._place(kept, layouts)
                await self._start_group(members)
                break
            except RankDied as error:
                if not attempts_left:
                    raise
                self.record.note("death", [] if error.rank is None else [error.rank], headline(error))
        took = f"{time.monotonic() - began:.1f} s"
        if self.record.layout != before:
            self.record.note(
                "resize", range(len(members)), f"{before} became {self.record.layout} in {took}: {reason}."
            )
        elif new := [rank for rank, member in enumerate(members) if member not in earlier]:
            pids = ", ".join(str(members[rank].location.pid) for rank in new[:8])
            self.record.note(
                "replacement", new, f"{name_ranks(new).capitalize()} went to process {pids} in {took}: {reason}."
            )

    async def _place(self, kept: Mapping[int, WorkerProcess], layouts: Sequence[Geometry]) -> list[WorkerProcess]:
        """Choose the layout, and each rank's process. Under the same layout, the `kept` stay at their ranks."""
        pool = self.pool
        leaving = await asyncio.to_thread(placement.draining)
        await pool.end([process for process in kept.values() if process.location.node_id in leaving])
        kept = {rank: process for rank, process in kept.items() if process.location.node_id not in leaving}
        if layouts[0].world_size < self.record.layout.world_size and pool.would_strand(
            [*kept.values()][: layouts[0].world_size]
        ):
            kept = {}
            await pool.empty()
        is_same = (layout := await self._find_room(len(kept), layouts)) == self.record.layout
        self.record.layout = layout
        if is_same and kept:
            new = iter(_numbered(layout, pool.take(layout.world_size - len(kept))))
            return [kept.get(rank) or next(new) for rank in range(layout.world_size)]
        pool.spares[:0] = kept.values()
        return _numbered(layout, pool.take(layout.world_size))

    async def _find_room(self, kept: int, layouts: Sequence[Geometry]) -> Geometry:
        """Return the first of the `layouts` for which there are processes enough.

        A node may yet be added, so this goes on trying for `start_timeout`.
        """
        outcomes: list[Geometry | PlacementError] = []

        async def has_room() -> bool:
            for layout in layouts:
                try:
                    await self.pool.fill(layout.world_size - kept, layout, patient=layout is layouts[-1])
                except PlacementError as error:
                    if len(outcomes) == len(layouts) - 1:
                        self.notices.append(f"Waiting up to {self._options.start_timeout:g} s for room. {error}")
                    outcomes.append(error)
                else:
                    outcomes.append(layout)
                    return True
            return False

        await wait_until_async(has_room, self._options.start_timeout, longest_pause=1.0)
        if isinstance(outcomes[-1], PlacementError):
            raise outcomes[-1]
        return outcomes[-1]

    async def _start_group(self, members: Sequence[WorkerProcess]) -> None:
        """Have these processes join as a new worker group, and begin to supervise it."""
        options = self.options
        # From the clock, so that it differs from a dead coordinator's too.
        self._last_group = max(time.time_ns() // 10**6, self._last_group + 1)
        group = self.group = WorkerGroup(self._last_group % 2**30, options, Processes(options, self.pool, members))
        joining = group.processes.start(self._coordinator, group.id, self.record.seed, self.notices.append)
        backing_up = asyncio.create_task(self.back_up())
        await joining
        await backing_up
        group.watch_for_deaths()
        infos = group.processes.infos
        commits = Commits(
            self.record, self.snapshot_stores, self._committing, group.id, infos, options.on_death == "shrink"
        )
        self.phase = running = GroupRunning(Supervisor(group), commits)
        self._watcher = asyncio.create_task(self._watch(running))
        for info in infos:
            log.info("Rank %d is process %d on node %s, with %s", info.rank, info.pid, info.node, info.device)

    async def _watch(self, running: GroupRunning) -> None:
        """Wait until a rank is lost, and then heal the world if its options say so."""
        if (error := await running.supervisor.loss()) is None or self.phase is not running:
            return
        self._note_deaths()
        if self._options.heals:
            self.record.lose_unmarked(error)
            layouts = self.layouts_down_from(self.record.layout) or [self.record.layout]
            self._begin(Status.HEALING, error, lambda: self._regroup(layouts, "a rank was lost"))

    async def _dissolve(self, keep: bool) -> dict[int, WorkerProcess]:
        """End the current worker group. Returns the processes that were kept, by their old ranks."""
        if (group := self.group) is None:
            return {}
        leaving: Sequence[int] = ()
        if keep and group.processes.infos:
            leaving = await abort.stop_all(group, min(STOP_SECONDS, self._options.collective_timeout))
            self._note_deaths()
        elif keep:
            leaving = await group.processes.joined()
        await group.dissolve(leaving)
        for rank in set(leaving) - group.processes.kept.keys():
            self.record.note("death", [rank], f"Rank {rank} was lost as it left its worker group.")
        self.group = None
        return group.processes.kept

    def _note_deaths(self) -> None:
        assert self.group is not None
        while self.group.deaths:
            rank, error = self.group.deaths.pop(0)
            info = self.group.processes.infos[rank]
            self.record.note(
                "death", [rank], f"Rank {rank}, process {info.pid} on node {info.node}: {ray_reason(str(error))}"
            )


def _numbered(layout: Geometry, processes: Sequence[WorkerProcess]) -> list[WorkerProcess]:
    return [
        processes[index] for index in placement_policy.number_ranks(layout, [process.location for process in processes])
    ]


def _restarted() -> RankDied:
    return RankDied("The world was restarted while this call was running.", node="", reason="restart() ended it")


def _without_ranks(error: Exception, death: RayparError | None) -> RayparError:
    if death is not None:
        return RankDied(f"{headline(death)}\nIt could not be replaced: {error}\n{RESTART}", **vars(death))
    failure = error if isinstance(error, RayparError) else RayparError(repr(error))
    return type(failure)(f"{failure}\nThe world has no ranks now. {RESTART}", **vars(failure))
