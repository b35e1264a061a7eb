"""The workers as Ray actors and as processes: starting, numbering, watching and ending them."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypar.cluster import planning, probe
from raypar.cluster.placement import Reservation
from raypar.errors import RankDied, RankTimeout, RayparError, describe_exception
from raypar.ipc.sockets import Address
from raypar.protocol.commands import GivesCommands
from raypar.protocol.options import Options
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.startup import Location, RankInfo, Setting
from raypar.rpc import actors
from raypar.wording import rank_list
from raypar.worker.actor import Worker

T = TypeVar("T")
EXIT_SECONDS = 10.0


class Processes:
    """Its lists are in rank order, once `start` has returned."""

    def __init__(self, options: Options, reservation: Reservation) -> None:
        self.workers: list[Actor[Worker]] = []
        self.infos: list[RankInfo] = []
        self.endpoints: list[Address | None] = []
        self.secret = secrets.token_bytes(32)
        self._options = options
        self._reservation = reservation
        self._locations: list[Location] = []
        self._lifelines: list[Ref[None]] = []
        self._step: list[asyncio.Future[Any]] = []  # The part of the start that is under way.

    async def start(
        self, coordinator: Actor[GivesCommands], group: int, never: Ref[None], tell: Callable[[str], None]
    ) -> None:
        """Start the actors, number them, and broadcast the partition. `never` is a ref that never becomes ready."""
        options = self._options
        device = self._reservation.device
        deadline = time.monotonic() + options.start_timeout
        self.workers = self._create_actors()
        placed = await self._from_all(
            [actors.call(each, Worker.locate, options.name) for each in self.workers], deadline
        )
        numbered = planning.number_ranks(options, device, placed, self._reservation.nodes)
        self.workers = [self.workers[index] for index, _ in numbered]
        self._locations = [placed[index] for index, _ in numbered]
        assignments = [assignment for _, assignment in numbered]
        if split := planning.split_tp_group(assignments):
            tell(f"The tp group {rank_list(split)} crosses nodes, which is slow: no placement that is free avoids it.")
        (port,) = await self._from_all([actors.call(self.workers[0], Worker.host_store)], deadline)
        setting = Setting(
            device=device,
            nodes=assignments[-1].node_rank + 1,
            store=(self._locations[0].address, port),
            secret=secrets.token_bytes(16),
            call_secret=self.secret,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
        )
        joins = [
            actors.call(worker, Worker.join, options, setting, assignment, coordinator, group)
            for worker, assignment in zip(self.workers, assignments, strict=True)
        ]
        for rank, joined in enumerate(await self._from_all(joins, deadline)):
            where = self._locations[rank]
            coords = options.layout.coords(rank)
            self.infos.append(RankInfo(rank, coords, where.address, joined.device, where.pid, where.node_id))
            self.endpoints.append(joined.endpoint)
        # Nothing more may be sent to the actors from this process: it would queue behind the lifeline.
        self._lifelines = [actors.call(each, Worker.lifeline, never) for each in self.workers]

    def progress(self) -> str:
        done = sum(each.done() for each in self._step)
        return f"{done} of {self._options.layout.world_size} ranks {'joined' if self._locations else 'started'}"

    async def death_of(self, rank: int) -> Exception:
        """Returns Ray's error when the rank dies."""
        try:
            await self._lifelines[rank]
        except Exception as error:
            return error
        raise AssertionError("a lifeline never runs")

    def kill(self, rank: int) -> None:
        ray.kill(self.workers[rank])

    async def frozen_stack(self, rank: int) -> str:
        return await probe.on_node(
            self._locations[rank], probe.frozen_stack, "It does not answer, nor does its node.\n"
        )

    async def last_output(self, rank: int) -> list[str]:
        return await probe.on_node(self._locations[rank], probe.last_output, [])

    async def stop(self, frozen: Collection[int], deaths: Collection[asyncio.Task[None]]) -> None:
        """End them all, wait for their `deaths`, and free their resources."""
        for worker in self.workers:
            ray.kill(worker)
        if deaths:
            await asyncio.wait(deaths, timeout=EXIT_SECONDS)
        # Ray calls an actor dead before its process is gone, and is slow to end one that is frozen.
        lingering = [each for rank, each in enumerate(self._locations) if rank in frozen or probe.is_here(each)]
        await asyncio.gather(*(probe.on_node(each, probe.end, None) for each in lingering))
        await asyncio.to_thread(self._reservation.release)

    def _create_actors(self) -> list[Actor[Worker]]:
        resources = dict(self._reservation.demand)
        factory: Any = ray.remote(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            runtime_env=dict(self._options.runtime_env or {}),
        )(Worker)
        group = self._reservation.group
        return [
            factory.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle, False)).remote()
            for bundle in self._reservation.bundles
        ]

    async def _from_all(self, refs: Sequence[Ref[T]], deadline: float) -> list[T]:
        """Wait for a step of the start on every actor, watching for the first failure."""
        futures = self._step = [asyncio.wrap_future(ref.future()) for ref in refs]
        await asyncio.wait(futures, timeout=max(0.0, deadline - time.monotonic()), return_when=asyncio.FIRST_EXCEPTION)
        for future in futures:  # Else asyncio would log each error that is not raised below.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        for rank, future in enumerate(futures):
            if future.done() and (error := future.exception()):
                raise self._start_failure(rank, error)
        if late := [rank for rank, future in enumerate(futures) if not future.done()]:
            message = (
                f"Ranks {rank_list(late)} did not start within {self._options.start_timeout:g} s. If a runtime_env is "
                "being installed, raise start_timeout. Otherwise check that the nodes can reach each other's ports."
            )
            raise RankTimeout(message, rank=late[0], missing=late, stacks={})
        return [future.result() for future in futures]

    def _start_failure(self, rank: int, error: BaseException) -> RayparError:
        node = self._locations[rank].address if self._locations else "unknown"
        if isinstance(error, ray.exceptions.RayTaskError):
            return RayparError(f"Rank {rank} (node {node}) could not start: {describe_exception(error.cause)}")
        return RankDied(
            f"Rank {rank} (node {node}) died as it started: {error}", rank=rank, node=node, reason=str(error)
        )
