"""A world's snapshot stores, as its coordinator sees them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypar.cluster import snapshot_store_names
from raypar.cluster.placement_policy import ClusterNode
from raypar.coordinator.state.snapshot_store import SnapshotStore
from raypar.coordinator.state.world_record import Owner, WorldRecord
from raypar.errors import RayparError, describe_exception
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.state import MEMORY_SHARE, LogEntry, SnapshotPart
from raypar.rpc import actors

T = TypeVar("T")
ANSWER_SECONDS = 20.0

log = logging.getLogger(__name__)


class PartHomes(NamedTuple):
    """Where the parts of one node's ranks go."""

    snapshot_store: Actor[SnapshotStore]  # That node's.
    room: int  # Bytes, for each rank.
    second: str | None  # The node that is to have a copy.
    second_room: float  # Bytes there, for each rank.


class SnapshotStores:
    """Starts and watches the stores, and has each part of a snapshot copied to a second node.

    The store on the coordinator's node also has a copy of its `WorldRecord`.
    """

    def __init__(self, options: LaunchOptions, never: Ref[None], owner: Owner | None) -> None:
        """`never` fails when this process dies. With no `owner`, `take_over` finds the dead coordinator's."""
        self.owner = owner
        self.by_node: dict[str, Actor[SnapshotStore]] = {}
        self.has_lost_one = False  # Since the last snapshot.
        self._options = options
        self._never = never
        self._here: str = ray.get_runtime_context().get_node_id()
        self._backup: Actor[SnapshotStore] | None = None  # The snapshot store whose copy is up to date.
        self._backing_up = asyncio.Lock()
        self._started: dict[str, asyncio.Future[None]] = {}  # By node.
        self._watchers: set[asyncio.Task[None]] = set()

    async def take_over(self) -> WorldRecord | None:
        """Find the stores of a dead coordinator, and return its record."""
        for node, snapshot_store in (
            await asyncio.to_thread(snapshot_store_names.snapshot_stores_of, self._options.identity)
        ).items():
            self._watch(node, snapshot_store)
        backups = await asyncio.gather(
            *(_answer(actors.call(snapshot_store, SnapshotStore.backup)) for snapshot_store in self.by_node.values())
        )
        if (backup := next(filter(None, backups), None)) is None:
            return None
        record, owner = backup
        self.owner = self.owner or owner
        await self.back_up(record)
        # No older copy may be left for a later coordinator to find.
        for node in self.by_node.keys() - {self._here}:
            actors.call(self.by_node[node], SnapshotStore.back_up, None)
        return record

    async def homes(self, of_ranks: Sequence[str], nodes: Mapping[str, ClusterNode]) -> dict[str, PartHomes]:
        """Decide where the ranks' parts go.

        By the node of the ranks, which `of_ranks` lists. Each has a copy on the next. With only one, the copy is on the
        coordinator's node if that is another, and only while it fits there.
        """
        ranks = Counter(of_ranks)
        ring = [rank for rank in ranks if rank in nodes]
        ring += [self._here] if len(ring) < 2 and self._here not in ring else []
        after = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
        second = {node: after.get(node, ring[0]) for node in ranks}
        parts = ranks + Counter(second[node] for node in of_ranks if second[node] != node)
        room = {
            node: MEMORY_SHARE * nodes[node].total.get("memory", 0) / count if node in nodes else math.inf
            for node, count in parts.items()
        }
        snapshot_stores = dict(zip(parts, await asyncio.gather(*map(self.on, parts)), strict=True))
        return {
            node: PartHomes(
                snapshot_stores[node],
                int(min(2**62, room[node], room[other] if other in ranks else math.inf)),
                None if other == node else other,
                room[other],
            )
            for node, other in second.items()
        }

    async def copied(self, parts: Sequence[SnapshotPart], homes: Mapping[str, PartHomes]) -> list[SnapshotPart]:
        """Have each part copied to its second node. Returns them with the nodes that have them now."""

        async def copy(part: SnapshotPart) -> SnapshotPart:
            first, _, second, room = homes[part.nodes[0]]
            if second is None or 2 * sum(part.chunks.values()) > room:
                return part
            try:
                await actors.call(await self.on(second), SnapshotStore.fetch_all, part.chunks, first)
            except (RayparError, ray.exceptions.RayError):
                self.has_lost_one = True
                return part
            return part._replace(nodes=(*part.nodes, second))

        return await asyncio.gather(*map(copy, parts))

    async def on(self, node: str) -> Actor[SnapshotStore]:
        """Return a node's store, and start it if there is none."""
        if node not in self.by_node:
            factory: Any = ray.remote(
                num_cpus=0,
                lifetime="detached",
                namespace=snapshot_store_names.NAMESPACE,
                name=snapshot_store_names.name_of(self._options.identity, node),
                get_if_exists=True,
                enable_task_events=False,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env=dict(self._options.runtime_env or {}),
            )(SnapshotStore)
            self._watch(node, factory.remote())
        snapshot_store = self.by_node[node]
        try:
            await asyncio.wait_for(asyncio.shield(self._started[node]), self._options.start_timeout)
        except (TimeoutError, ray.exceptions.RayError) as error:
            self._lose(node, snapshot_store)
            raise RayparError(
                f"No actor to keep snapshots could be had on a node: {describe_exception(error)}"
            ) from None
        return snapshot_store

    async def home(self) -> Actor[SnapshotStore]:
        return await self.on(self._here)

    async def back_up(self, record: WorldRecord, entry: LogEntry | None = None) -> None:
        """Copy the record to this node's store. `entry` is all that has changed since the last time, if that is so."""
        async with self._backing_up:
            if entry and self._backup and await _succeeds(actors.call(self._backup, SnapshotStore.log, entry)):
                return
            self._backup = None
            for _ in range(2):  # The snapshot store may have died just now.
                with contextlib.suppress(RayparError):
                    snapshot_store = await self.home()
                    if await _succeeds(actors.call(snapshot_store, SnapshotStore.back_up, record)):
                        self._backup = snapshot_store
                        return
                    self._lose(self._here, snapshot_store)  # It must not be left with an older record.
            log.error("The world's record has no copy, and would be lost with the coordinator")

    async def keep_only(self, names: Collection[str]) -> dict[str, set[str]]:
        """Have all stores free every chunk but these.

        Returns, by node, those of these chunks that can be had there. A snapshot store that does not answer is left out.
        """
        snapshot_stores = dict(self.by_node)
        held = await asyncio.gather(
            *(
                _answer(actors.call(snapshot_store, SnapshotStore.keep_only, names))
                for snapshot_store in snapshot_stores.values()
            )
        )
        answers = dict(zip(snapshot_stores, held, strict=True))
        return {node: answer for node, answer in answers.items() if answer is not None and node in self.by_node}

    def end_all_but(self, nodes: Collection[str]) -> None:
        """End the stores of all other nodes. One with nothing to keep would stop its node from being taken away."""
        for node in self.by_node.keys() - {*nodes, self._here}:
            ray.kill(self.by_node.pop(node))

    def _watch(self, node: str, snapshot_store: Actor[SnapshotStore]) -> None:
        async def watch() -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                await actors.call(snapshot_store, SnapshotStore.forever)
            self._lose(node, snapshot_store)

        self.by_node[node] = snapshot_store
        serving = actors.call(snapshot_store, SnapshotStore.serve, [self._never], self.owner)
        self._started[node] = asyncio.wrap_future(serving.future())
        self._watchers.add(task := asyncio.create_task(watch()))
        task.add_done_callback(self._watchers.discard)

    def _lose(self, node: str, snapshot_store: Actor[SnapshotStore]) -> None:
        if self.by_node.get(node) is snapshot_store:
            log.warning("The snapshot store on node %s is gone", node[:8])
            del self.by_node[node]
            self.has_lost_one = True
            ray.kill(snapshot_store)


async def _answer(call: Awaitable[T]) -> T | None:
    """Await a store's answer, or return None if it has died or stays silent."""
    try:
        return await asyncio.wait_for(call, ANSWER_SECONDS)
    except (TimeoutError, ray.exceptions.RayError):
        return None


async def _succeeds(call: Awaitable[None]) -> bool:
    async def finish() -> bool:
        await call
        return True

    return bool(await _answer(finish()))
