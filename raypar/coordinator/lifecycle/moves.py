"""The changes that nothing has failed for: resizing, leaving a draining node, growing back, and restocking spares."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from raypar.cluster import placement
from raypar.coordinator.lifecycle.transitions import Closed, GroupRunning, Lifecycle
from raypar.coordinator.state import ledger
from raypar.errors import PlacementError, UsageError
from raypar.layout.geometry import Geometry
from raypar.util.messages import headline

LOOK_SECONDS = 1.0
RESTORE_SECONDS = 10.0  # A new spare's imports are put off for this long, or until a restore no longer needs the cores.
CALLER = "coordinator"

log = logging.getLogger(__name__)


class Moves:
    """Decides when to move a healthy world, and gets the processes ready beforehand."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._world = lifecycle
        self._record = lifecycle.record
        self._lock = asyncio.Lock()
        self._way_back: Geometry | None = None  # The layout before the last move.
        self._watcher: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Begin to look, once a second, for a draining node, room to grow, and missing spares."""
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def resize(self, layout: Geometry) -> None:
        """Move to a layout that the user has asked for.

        Returns once the move has begun, or waits only for the snapshot that the next caller will take. If that snapshot
        shows that the state cannot be mapped, this raises when it is called again.
        """
        self.watch()
        async with self._lock:
            running = await self._world.running()
            if layout == self._record.layout:
                self._record.wanted = layout
                return
            if refusal := running.commits.refusals.pop(layout, None):
                raise UsageError(f"{refusal} The world goes on as {self._record.layout}.")
            if why := self._obstacle():
                raise UsageError(f"The world cannot be resized: {why}. Nothing has been changed.")
            try:
                await self._get_ready(layout.world_size - self._record.layout.world_size, layout, patient=True)
            except PlacementError as error:
                raise PlacementError(f"There is no room for {layout}. The world goes on as it is. {error}") from None
            await self._move(running, layout, layout, "resize() was called")

    def go_back_if_failed(self, running: GroupRunning) -> None:
        """Return to the old layout if the stateful objects could not be restored under the new one.

        The snapshot is still of that.
        """
        snapshot = self._record.ledger.snapshot
        if self._way_back is None or self._world.phase is not running:
            return
        if snapshot is None or snapshot.layout == self._record.layout:
            self._way_back = None
        elif running.supervisor.last_failed is not None:
            layout = self._record.wanted = self._way_back
            self._way_back = None
            self._world.move(layout, f"the stateful objects could not be restored under {self._record.layout}")

    def shrink_further(self, why: str) -> bool:
        """Try the next smaller layout, since the objects could not be built under this one. Returns whether there is one."""
        layout, snapshot = self._record.layout, self._record.ledger.snapshot
        if (
            self._way_back is not None
            or snapshot is None
            or (layout.tp, layout.pp) == (snapshot.layout.tp, snapshot.layout.pp)
        ):
            return False
        self._record.unfit.add(layout)
        smaller = [
            candidate
            for candidate in self._world.layouts_down_from(self._record.wanted)
            if candidate.world_size <= layout.world_size
        ]
        if smaller:
            self._world.move(smaller[0], f"the stateful objects could not be built under {layout}: {why}")
        return bool(smaller)

    async def _watch(self) -> None:
        seen: GroupRunning | None = None
        since = 0.0
        while not isinstance(self._world.phase, Closed):
            running = self._world.phase
            if running is not seen and isinstance(running, GroupRunning):
                seen, since = running, time.monotonic()
            if seen is not None and running is seen and not self._lock.locked() and seen.commits.target is None:
                is_quiet = (
                    seen.commits.is_restored
                    or not self._record.ledger.snapshot
                    or time.monotonic() - since > RESTORE_SECONDS
                )
                try:
                    async with self._lock:
                        await self._look(seen, is_quiet)
                except Exception as error:  # Such as Ray's own, while a node goes. This loop must not end.
                    log.info("A move was put off: %s", headline(error))
            await asyncio.sleep(LOOK_SECONDS)

    async def _look(self, running: GroupRunning, is_quiet: bool) -> None:
        world = self._world
        layout = self._record.layout
        leaving = await asyncio.to_thread(placement.draining) if world.options.heals else set()
        if moving := sum(info.node_id in leaving for info in running.supervisor.group.processes.infos):
            if new := await self._first_with_room(world.layouts_down_from(layout), layout.world_size - moving):
                await self._between_calls(running)
                world.snapshot_stores.has_lost_one = True
                world.move(new, "Ray is draining a node")
        elif is_quiet and world.phase is running:
            larger = [
                candidate
                for candidate in world.layouts_down_from(self._record.wanted)
                if candidate.world_size > layout.world_size
            ]
            larger = [candidate for candidate in larger if candidate not in running.commits.refusals]
            if not self._obstacle() and (new := await self._first_with_room(larger, layout.world_size)):
                await self._move(running, new, self._record.wanted, "there is room again")
            elif world.phase is running:
                await world.pool.restock(layout)

    async def _first_with_room(self, layouts: list[Geometry], staying: int) -> Geometry | None:
        for layout in layouts:
            with contextlib.suppress(PlacementError):
                await self._get_ready(layout.world_size - staying, layout, patient=False)
                return layout
        return None

    async def _get_ready(self, more: int, layout: Geometry, patient: bool) -> None:
        """Start `more` processes, and have them import their libraries. Calls go on meanwhile."""
        pool = self._world.pool
        await pool.fill(more, layout, patient)
        if more > 0 and (imports := pool.prepare_spares()):
            await asyncio.wait(imports, timeout=self._world.options.start_timeout)

    async def _move(self, running: GroupRunning, layout: Geometry, wanted: Geometry, reason: str) -> None:
        """Move as soon as a snapshot shows that the state can be mapped."""

        def begin() -> None:
            self._way_back = self._record.layout
            self._record.unfit &= self._record.unfit if wanted == self._record.wanted else set()
            self._record.wanted = wanted
            self._world.move(layout, reason)

        await self._between_calls(running)
        snapshot = self._record.ledger.snapshot
        if snapshot is None or (snapshot.layout == layout and not running.commits.is_restored):
            begin()
        else:
            running.commits.want_snapshot(layout, begin)

    async def _between_calls(self, running: GroupRunning) -> None:
        """Take the lease. The next holder is told of any upkeep."""
        await running.supervisor.acquire(CALLER, 0, running.commits.upkeep_for)

    def _obstacle(self) -> str | None:
        """Say why the state cannot go to another layout now, if it cannot."""
        state = self._record.ledger
        if state.streams:
            return "a stream on a stateful object is open, and a generator cannot be moved; finish or close it"
        return ledger.obstacle(state.snapshot.recipes.values()) if state.snapshot else None
