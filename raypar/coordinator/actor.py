"""The coordinator actor: a world's control plane. It imports no torch and carries no tensors."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import ray

from raypar.cluster import placement
from raypar.cluster.logs import log_to_file
from raypar.coordinator import states
from raypar.coordinator.processes import Processes
from raypar.coordinator.supervisor import Supervisor
from raypar.coordinator.worker_group import WorkerGroup
from raypar.errors import RankDied, RayparError, UsageError, WorldClosed, did_you_mean
from raypar.protocol.calls import CallId, Output
from raypar.protocol.commands import Answer, Command, Heartbeat, Terminate, Vitals
from raypar.protocol.leases import Lease, Report, Result, Status, Summary
from raypar.protocol.options import Options
from raypar.protocol.payloads import AnyPayload
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.registry import Published, Recipe, Registry
from raypar.protocol.startup import RankInfo
from raypar.rpc import actors
from raypar.wording import RESTART, headline

P = ParamSpec("P")
R = TypeVar("R")
ORPHAN_SECONDS = 60.0  # A coordinator that nobody starts within this has lost its launcher, and exits.
OUTPUT_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Starting:
    pass


@dataclass(frozen=True)
class Running:
    supervisor: Supervisor
    replaced_at: float  # When the worker group before this one was ended.


@dataclass(frozen=True)
class StartFailed:
    error: RayparError


@dataclass(frozen=True)
class Closed:
    pass


def request(method: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, Result[R]]]:
    """Marks a method for callers, whose errors go back as values."""

    @functools.wraps(method)
    async def answer(*args: P.args, **kwargs: P.kwargs) -> Result[R]:
        try:
            return Result(await method(*args, **kwargs))
        except RayparError as error:
            return Result(error)

    return answer


class Coordinator:
    """Is always a detached actor, and watches its owner itself.

    Ray frees a placement group when the detached actor that made it dies. That of any other actor stays until the
    job ends, so a world launched in a Serve replica or a Tune trial would leak it.
    """

    def __init__(self, options: Options, registry: Registry) -> None:
        self._options = options
        self._registry = registry
        self._since = time.time()
        self._phase: Starting | Running | StartFailed | Closed = Starting()
        self._group: WorkerGroup | None = None  # From the start of its processes to their end.
        self._replacing = asyncio.Lock()
        self._closing = asyncio.Lock()
        self._notices: list[str] = []
        self._owner_watch: list[asyncio.Task[None]] = []
        self._orphan_timer = asyncio.get_event_loop().call_later(ORPHAN_SECONDS, os._exit, 0)

    # What workers call.

    async def next_command(self, group: int, rank: int, answer: Answer | None) -> tuple[int, Command[Any]]:
        if self._group is None or self._group.id != group:
            raise WorldClosed("This rank has been replaced.")
        return await self._group.next_command(rank, answer)

    async def heartbeat(self, group: int, rank: int, heartbeat: Heartbeat) -> None:
        if self._group is not None and self._group.id == group:
            self._group.note_heartbeat(rank, heartbeat)

    # What callers call.

    @request
    async def start(self, owner: Sequence[Ref[None]]) -> list[RankInfo]:
        """`owner` is empty for a detached world. Otherwise it has the launching process's result of `forever`."""
        self._orphan_timer.cancel()
        log_to_file(f"{self._options.name}-coordinator.log")
        self._handle: Actor[Coordinator] = ray.get_runtime_context().current_actor
        self._never = actors.call(self._handle, Coordinator.forever)
        self._owner_watch = [asyncio.create_task(self._end_with(each)) for each in owner]
        return await self._replace_group()

    @request
    async def restart(self) -> list[RankInfo]:
        if isinstance(self._phase, Closed):
            raise self._closed()
        return await self._replace_group()

    @request
    async def close(self) -> dict[int, Output]:
        """Returns what the ranks wrote as they exited."""
        log.info("World %r is closing", self._options.name)
        group = self._group if isinstance(self._phase, Running) else None
        self._retire(Closed(), self._closed())
        async with self._closing:
            if group is not None:
                await group.let_exit()
            await self._stop_group()
        return group.take_output() if group else {}

    @request
    async def terminate(self) -> None:
        (await self._running()).supervisor.group.tell(Terminate())

    @request
    async def ping(self) -> None:
        pass

    @request
    async def acquire(self, caller: str, abandoned: CallId | None) -> Lease:
        """`abandoned` is a call that this caller has cancelled. That request may have been lost, or be yet to arrive."""
        supervisor = (await self._running()).supervisor
        if abandoned is not None:
            await supervisor.cancel(abandoned)
        return await supervisor.acquire(caller, calls=1)

    @request
    async def poll(self, call: CallId, suspect: bool) -> Report:
        running = await self._running()
        if call.lease >> 32 != running.supervisor.group.id:
            return Report(_restarted(), finished=True, replaced_for=time.monotonic() - running.replaced_at)
        return await running.supervisor.poll(call, suspect)

    @request
    async def output(self, ranks: Collection[int]) -> dict[int, Output]:
        """Wait for the output that is due from these ranks, and return all that has come."""
        group = (await self._running()).supervisor.group
        if due := [answer for rank, answer in group.output_due().items() if rank in ranks]:
            await asyncio.wait(due, timeout=OUTPUT_SECONDS)
        return group.take_output()

    @request
    async def cancel(self, call: CallId) -> None:
        await (await self._running()).supervisor.cancel(call)

    @request
    async def check(self, seconds: float) -> None:
        await (await self._running()).supervisor.check(seconds)

    @request
    async def stacks(self) -> list[str]:
        group = (await self._running()).supervisor.group
        return list((await group.stacks(group.ranks)).values())

    @request
    async def vitals(self) -> tuple[str, dict[int, Vitals]]:
        return str((await self.summary()).status), await self._group.vitals() if self._group else {}

    @request
    async def remember(self, key: str, recipe: Recipe) -> None:
        self._registry.recipes[key] = recipe
        if self._options.detached:
            await _take_ownership(recipe)

    @request
    async def forget(self, key: str) -> None:
        self._registry.forget(key)

    @request
    async def rebuild(self, caller: str) -> tuple[Lease, dict[str, Recipe]]:
        """Give the caller the lease for long enough to build the spawned objects again."""
        supervisor = (await self._running()).supervisor
        recipes = self._registry.recipes
        return await supervisor.acquire(caller, calls=sum(1 + each.dropped for each in recipes.values())), recipes

    @request
    async def publish(self, name: str, published: Published) -> None:
        self._registry.published[name] = published

    @request
    async def published(self, name: str) -> Published:
        if name not in self._registry.published:
            hint = did_you_mean(str(name), map(str, self._registry.published))
            raise UsageError(f"Nothing is published as {name!r}.{hint} world.publish(name, handle) does that.")
        return self._registry.published[name]

    async def summary(self) -> Summary:
        match self._phase:
            case Running(supervisor):
                state = supervisor.state
                problem = headline(state.error) if isinstance(state, states.Broken) else ""
                infos = supervisor.group.processes.infos
                return Summary(self._options, states.status_of(state), infos, self._since, problem)
            case StartFailed(error):
                return Summary(self._options, Status.BROKEN, [], self._since, headline(error))
        status = Status.CLOSED if isinstance(self._phase, Closed) else Status.STARTING
        return Summary(self._options, status, [], self._since, "")

    async def progress(self) -> str:
        return self._group.processes.progress() if self._group else "reserving resources"

    async def notices(self) -> list[str]:
        """New warnings about placement. A caller that waits asks for them, to see that the coordinator is alive."""
        notices = list(self._notices)
        del self._notices[: len(notices)]  # Another thread may have added one just now.
        return notices

    async def forever(self) -> None:
        """Its result never comes. Whoever awaits it is told when the process that asked for it dies."""
        await asyncio.Event().wait()

    async def _running(self) -> Running:
        if isinstance(self._phase, Starting):
            async with self._replacing:
                pass
        match self._phase:
            case Running():
                return self._phase
            case StartFailed(error):
                raise error
            case Closed():
                raise self._closed()
        raise RayparError(f"World {self._options.name!r} is still starting.")

    async def _replace_group(self) -> list[RankInfo]:
        async with self._replacing:
            log.info("World %r is starting %s", self._options.name, self._options.layout)
            self._retire(Starting(), _restarted())
            await self._stop_group()
            replaced_at = time.monotonic()
            try:
                group = await self._start_group()
            except RayparError as error:
                log.error("World %r could not start: %s", self._options.name, headline(error))
                await self._stop_group()
                self._phase = StartFailed(type(error)(f"{error}\nThe world has no ranks now. {RESTART}", **vars(error)))
                raise
            self._phase = Running(Supervisor(group), replaced_at)
            for each in group.processes.infos:
                log.info("Rank %d is process %d on node %s, with %s", each.rank, each.pid, each.node, each.device)
            return group.processes.infos

    async def _start_group(self) -> WorkerGroup:
        reservation = await asyncio.to_thread(placement.reserve, self._options, self._notices.append)
        group_id = time.time_ns() // 10**6 % 2**30  # From the clock, so that it differs from a dead coordinator's too.
        group = self._group = WorkerGroup(group_id, self._options, Processes(self._options, reservation))
        await group.processes.start(self._handle, group_id, self._never, self._notices.append)
        group.watch_for_deaths()
        return group

    def _retire(self, phase: Starting | Closed, why: RayparError) -> None:
        if isinstance(self._phase, Running):
            self._phase.supervisor.retire(why)
        self._phase = phase

    async def _stop_group(self) -> None:
        if self._group is not None:
            await self._group.stop()
        self._group = None

    async def _end_with(self, owner: Ref[None]) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await owner
        log.info("The process that launched world %r is gone", self._options.name)
        await self.close()
        ray.kill(self._handle)

    def _closed(self) -> WorldClosed:
        return WorldClosed(f"World {self._options.name!r} is closed. Launch a new one.")


def _restarted() -> RankDied:
    return RankDied("The world was restarted while this call was running.", node="", reason="restart() ended it")


async def _take_ownership(recipe: Recipe) -> None:
    """Large arguments belong to the job that put them in the object store, and would be lost with it. Take copies."""
    stored: set[Any] = {each for task in recipe.tasks for each in task.arguments if isinstance(each, ray.ObjectRef)}
    copies: dict[Any, AnyPayload] = {each: actors.put(await each) for each in stored}

    def own(payload: AnyPayload) -> AnyPayload:
        return copies[payload] if isinstance(payload, ray.ObjectRef) else payload

    recipe.tasks = [task._replace(arguments=[*map(own, task.arguments)]) for task in recipe.tasks]
