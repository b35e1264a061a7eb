"""The coordinator's hold on one set of rank processes: starting them, giving them orders, noticing their death."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypar.cluster import planning, probe
from raypar.cluster.placement import Reservation
from raypar.comm.records import rank_list
from raypar.errors import RankDied, RankTimeout, RayparError, describe_exception
from raypar.ipc.sockets import Address
from raypar.protocol.calls import Location, Output, RankInfo, Setting, Snapshot, Vitals
from raypar.protocol.options import Options
from raypar.worker.actor import RankActor

EXIT_SECONDS = 10.0


class Mailbox:
    """One rank's orders, which it fetches and answers one at a time."""

    def __init__(self) -> None:
        self.orders: deque[tuple[int, str, tuple[Any, ...], asyncio.Future[Any], float]] = deque()
        self.posted = asyncio.Event()

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self.orders[0][4] if self.orders else 0.0


class Crew:
    def __init__(self, number: int, options: Options, reservation: Reservation) -> None:
        self.number, self.options, self.reservation = number, options, reservation
        self.actors: list[Any] = []
        self.locations: list[Location] = []
        self.infos: list[RankInfo] = []
        self.doors: list[Address | None] = []
        self.secret = secrets.token_bytes(32)
        self.mailboxes = [Mailbox() for _ in reservation.bundles]
        self.first_death: asyncio.Future[tuple[int, Exception]] = asyncio.Future()
        self.ended: dict[int, str] = {}  # Ranks whose processes were ended because they could not go on, and why.
        self._lifelines: list[asyncio.Task[None]] = []
        self._output: dict[int, list[tuple[int, bytes]]] = {}
        self._step: list[asyncio.Future[Any]] = []
        self._dead: set[int] = set()
        self._numbers = itertools.count()

    async def start(self, coordinator: Any, never: Any, tell: Callable[[str], None]) -> None:
        """Start the actors, number them, and broadcast the partition."""
        options, reservation = self.options, self.reservation
        resources: dict[str, Any] = dict(reservation.demand)
        factory: Any = ray.remote(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            runtime_env=dict(options.runtime_env or {}),
        )(RankActor)
        self.actors = [
            factory.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, bundle, False)
            ).remote()
            for bundle in reservation.bundles
        ]
        deadline = time.monotonic() + options.start_timeout
        placed = await self._from_all([actor.locate.remote(options.name) for actor in self.actors], deadline)
        numbered = planning.number_ranks(options, reservation.device, placed, reservation.nodes)
        self.actors = [self.actors[index] for index, _ in numbered]
        self.locations = [placed[index] for index, _ in numbered]
        assignments = [assignment for _, assignment in numbered]
        if group := planning.split_tp_group(assignments):
            tell(f"The tp group {rank_list(group)} crosses nodes, which is slow: no placement that is free avoids it.")
        (port,) = await self._from_all([self.actors[0].host_store.remote()], deadline)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        store = self.locations[0].address, port
        setting = Setting(
            reservation.device, assignments[-1].node_rank + 1, store, secrets.token_bytes(16), self.secret, seed
        )
        joins = [
            actor.join.remote(options, setting, assignment, coordinator, self.number)
            for actor, assignment in zip(self.actors, assignments, strict=True)
        ]
        for rank, (device, door) in enumerate(await self._from_all(joins, deadline)):
            where = self.locations[rank]
            self.infos.append(
                RankInfo(rank, options.layout.coords(rank), where.address, device, where.pid, where.node_id)
            )
            self.doors.append(door)
        # Nothing more may be sent to the actors from here: it would queue behind the lifeline.
        self._lifelines = [
            asyncio.create_task(self._watch(rank, actor.lifeline.remote(never)))
            for rank, actor in enumerate(self.actors)
        ]

    async def next_order(self, rank: int, answer: tuple[int, Any] | None) -> tuple[str, tuple[Any, ...]]:
        box = self.mailboxes[rank]
        if answer is not None and box.orders and box.orders[0][0] == answer[0]:
            if isinstance(answer[1], Exception):
                self.end(rank, str(answer[1]))
            else:
                if isinstance(answer[1], Snapshot) and answer[1].output:
                    self._output.setdefault(rank, []).extend(answer[1].output)
                box.orders.popleft()[3].set_result(answer[1])
        while not box.orders:
            box.posted.clear()
            await box.posted.wait()
        number, name, args, _, _ = box.orders[0]
        return name, (number, *args)

    async def ask(self, name: str, *args: Any, seconds: float, ranks: Sequence[int] | None = None) -> dict[int, Any]:
        """Give an order, and return the answers that come in time. A rank that is silent still gets it later."""
        futures = {}
        for rank in range(len(self.actors)) if ranks is None else ranks:
            if rank in self._dead:
                continue
            box = self.mailboxes[rank]
            if not box.orders or box.orders[-1][1:3] != (name, args):  # Do not pile polls on a silent rank.
                box.orders.append((next(self._numbers), name, args, asyncio.Future(), time.monotonic()))
                box.posted.set()
            futures[rank] = box.orders[-1][3]
        if futures:
            await asyncio.wait(futures.values(), timeout=seconds)
        return {rank: each.result() for rank, each in futures.items() if each.done() and not each.cancelled()}

    def end(self, rank: int, why: str) -> None:
        """Give up on a rank. Its process may hold a GPU's memory, or spin in a kernel, so it is killed."""
        if rank not in self._dead:
            self.ended[rank] = why
            ray.kill(self.actors[rank])
            self._lose(rank, RuntimeError(why))

    def is_alive(self, rank: int) -> bool:
        return rank not in self._dead

    @property
    def died_by_itself(self) -> bool:
        """Whether a rank's death is the first cause, rather than what a failed call led to."""
        return self.first_death.done() and self.first_death.result()[0] not in self.ended

    def take_output(self) -> tuple[dict[int, Output], set[int]]:
        """The output that has come with answers, and the ranks whose answers are still due."""
        output, self._output = self._output, {}
        return dict(output), {rank for rank, box in enumerate(self.mailboxes) if box.orders}

    async def stacks(self, seconds: float = 1.0) -> list[str]:
        answers = await self.ask("look", False, True, seconds=seconds)

        async def stack(rank: int) -> str:
            if rank in self._dead:
                return "Dead.\n"
            if rank in answers:
                return str(answers[rank].stack)
            return await probe.on_node(
                self.locations[rank], probe.frozen_stack, "It does not answer, nor does its node.\n"
            )

        return list(await asyncio.gather(*map(stack, range(len(self.actors)))))

    async def vitals(self) -> dict[int, Vitals]:
        answers = await self.ask("vitals", seconds=2.0)
        return {
            rank: answers.get(rank) or Vitals("dead" if rank in self._dead else "silent")
            for rank in range(len(self.actors))
        }

    def progress(self) -> str:
        done = sum(each.done() for each in self._step)
        return f"{done} of {len(self.mailboxes)} ranks {'joined' if self.locations else 'started'}"

    async def stop(self) -> None:
        silent = [box.silent_for > 1 for box in self.mailboxes]
        for actor in self.actors:
            ray.kill(actor)
        if self._lifelines:
            await asyncio.wait(self._lifelines, timeout=EXIT_SECONDS)
        # Ray calls an actor dead before its process is gone, and is slow to end one that is frozen.
        doomed = (each for each, frozen in zip(self.locations, silent, strict=False) if frozen or probe.is_here(each))
        await asyncio.gather(*(probe.on_node(each, probe.end, None) for each in doomed))
        await asyncio.to_thread(self.reservation.release)
        for box in self.mailboxes:  # Let the requests of the dead return, so that they do not pile up.
            box.orders.append((-1, "look", (), asyncio.Future(), 0.0))
            box.posted.set()

    async def _watch(self, rank: int, lifeline: Any) -> None:
        try:
            await lifeline
        except Exception as error:
            self._lose(rank, error)

    def _lose(self, rank: int, error: Exception) -> None:
        self._dead.add(rank)
        while self.mailboxes[rank].orders:
            self.mailboxes[rank].orders.popleft()[3].cancel()
        if not self.first_death.done():
            self.first_death.set_result((rank, error))

    async def _from_all(self, refs: Sequence[Any], deadline: float) -> list[Any]:
        """Wait for a step of the start on every actor, watching for the first failure."""
        futures = self._step = [asyncio.wrap_future(ref.future()) for ref in refs]
        await asyncio.wait(futures, timeout=max(0.0, deadline - time.monotonic()), return_when=asyncio.FIRST_EXCEPTION)
        late = [rank for rank, future in enumerate(futures) if not future.done()]
        errors = [
            (rank, error) for rank, future in enumerate(futures) if future.done() and (error := future.exception())
        ]
        for future in futures:
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        for rank, error in errors:
            node = self.locations[rank].address if self.locations else "unknown"
            if isinstance(error, ray.exceptions.RayTaskError):
                raise RayparError(f"Rank {rank} (node {node}) could not start: {describe_exception(error.cause)}")
            raise RankDied(
                f"Rank {rank} (node {node}) died as it started: {error}", rank=rank, node=node, reason=str(error)
            )
        if late:
            raise RankTimeout(
                f"Ranks {rank_list(late)} did not start within {self.options.start_timeout:g} s. If a runtime_env is "
                "being installed, raise start_timeout. Otherwise check that the nodes can reach each other's ports.",
                rank=late[0],
                missing=late,
                stacks={},
            )
        return [future.result() for future in futures]
