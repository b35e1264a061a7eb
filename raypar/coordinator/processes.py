"""The processes of one worker group, as Ray actors: joining them, watching them, and letting them go."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import ray

from raypar.cluster import placement_policy, probe
from raypar.coordinator.pool import Pool, WorkerProcess
from raypar.ipc.sockets import Address
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.startup import Joined, RankInfo, Setting
from raypar.rpc import actors
from raypar.util.messages import rank_list
from raypar.worker.actor import Worker

EXIT_SECONDS = 10.0
LEAVE_SECONDS = 30.0

log = logging.getLogger(__name__)


class EndsGroups(Protocol):
    async def until_dissolved(self, group: int) -> None: ...


class Processes:
    """The actors of one worker group. Its lists are in rank order."""

    def __init__(self, options: LaunchOptions, pool: Pool, members: Sequence[WorkerProcess]) -> None:
        self.members = members
        self.workers = [member.worker for member in members]
        self.infos: list[RankInfo] = []
        self.endpoints: list[Address | None] = []
        self.secret = secrets.token_bytes(32)
        self.kept: dict[int, WorkerProcess] = {}  # By rank: those that `dissolve` did not end.
        self.dissolved = asyncio.Event()
        self._options = options
        self._pool = pool
        self._locations = [member.location for member in members]
        self._joins: list[Ref[Joined]] = []
        self._lifelines: list[Ref[None]] = []

    async def start(self, coordinator: Actor[Any], group: int, seed: int, tell: Callable[[str], None]) -> None:
        """Send each process its rank and its groups, and wait until all have joined."""
        options = self._options
        pool = self._pool
        deadline = time.monotonic() + options.start_timeout
        assignments = placement_policy.assign(options, pool.device, self._locations, pool.nodes)
        if split := placement_policy.split_tp_group(assignments):
            tell(f"The tp group {rank_list(split)} crosses nodes, which is slow: no placement that is free avoids it.")
        hosting = [actors.call(self.workers[0], Worker.host_store)]
        (port,) = await pool.steps.from_all("joined", hosting, deadline, self._locations)
        setting = Setting(
            device=pool.device,
            nodes=len({location.node_id for location in self._locations}),
            store=(self._locations[0].address, port),
            secret=secrets.token_bytes(16),
            call_secret=self.secret,
            seed=seed,
        )
        joins = self._joins = [
            actors.call(worker, Worker.join, options, setting, assignment, coordinator, group)
            for worker, assignment in zip(self.workers, assignments, strict=True)
        ]
        for rank, joined in enumerate(await pool.steps.from_all("joined", joins, deadline, self._locations)):
            where = self._locations[rank]
            coords = options.layout.coords(rank)
            self.infos.append(RankInfo(rank, coords, where.address, joined.device, where.pid, where.node_id))
            self.endpoints.append(joined.endpoint)
        # Whatever this process sends to an actor from now on queues behind the lifeline, until that has run.
        end = actors.call(coordinator, EndsGroups.until_dissolved, group)
        self._lifelines = [actors.call(worker, Worker.lifeline, end) for worker in self.workers]

    async def joined(self) -> list[int]:
        """After a start that has failed, return the ranks that did their part of it."""
        joins = [asyncio.wrap_future(join.future()) for join in self._joins]
        done = (await asyncio.wait(joins, timeout=EXIT_SECONDS))[0] if joins else ()
        return [rank for rank, join in enumerate(joins) if join in done and not join.exception()]

    async def death_of(self, rank: int) -> Exception:
        """Returns Ray's error when the rank dies."""
        try:
            await self._lifelines[rank]
        except Exception as error:
            return error
        return RuntimeError("it has left its worker group")

    def kill(self, rank: int) -> None:
        ray.kill(self.workers[rank])

    async def has_exited(self, rank: int) -> bool:
        return await probe.on_node(self._locations[rank], probe.has_exited, False)

    async def frozen_stack(self, rank: int) -> str:
        return await probe.on_node(
            self._locations[rank], probe.frozen_stack, "It does not answer, nor does its node.\n"
        )

    async def last_output(self, rank: int) -> list[str]:
        return await probe.on_node(self._locations[rank], probe.last_output, [])

    async def dissolve(
        self, leaving: Collection[int], frozen: Collection[int], deaths: Sequence[asyncio.Task[None]]
    ) -> None:
        """Keep the processes of the `leaving` ranks, if they leave in good order. End the others."""
        if leaving:
            self.dissolved.set()
        left = await asyncio.gather(*map(self._leave, leaving))
        self.kept = {rank: self.members[rank] for rank, has_left in zip(leaving, left, strict=True) if has_left}
        ending = [rank for rank in range(len(self.members)) if rank not in self.kept]
        for rank in ending:
            self.kill(rank)
        if deaths:
            await asyncio.wait(deaths, timeout=EXIT_SECONDS)
        self.dissolved.set()
        await self._pool.end([self.members[rank] for rank in ending], [self.members[rank] for rank in frozen])

    async def _leave(self, rank: int) -> bool:
        try:
            await asyncio.wait_for(actors.call(self.workers[rank], Worker.leave), LEAVE_SECONDS)
        except (TimeoutError, ray.exceptions.RayError) as error:
            log.warning("Rank %d could not leave its worker group: %r", rank, error)
            return False
        return True
