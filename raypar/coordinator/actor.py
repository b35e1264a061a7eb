"""The coordinator actor: a world's control plane. It imports no torch and carries no tensors."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from typing import Any, NamedTuple

import ray

from raypar.cluster import placement
from raypar.coordinator.root_causes import RESTART
from raypar.coordinator.supervisor import Supervisor
from raypar.coordinator.worker_group import Crew
from raypar.errors import RankDied, RayparError, UsageError, WorldClosed, did_you_mean
from raypar.protocol.calls import Grant, RankInfo, Recipe, Report, State, Ticket, Vitals, forget
from raypar.protocol.options import Options

ORPHAN_SECONDS = 60.0


class Summary(NamedTuple):
    options: Options
    state: State
    ranks: list[RankInfo]
    since: float
    problem: str


class Coordinator:
    """Is always a detached actor, and watches its owner itself.

    Ray frees a placement group when the detached actor that made it dies. That of any other actor stays until the
    job ends, so a world launched in a Serve replica or a Tune trial would leak it.
    """

    def __init__(self, options: Options, recipes: dict[str, Recipe]) -> None:
        self._options, self._recipes = options, recipes
        self._since = time.time()
        self._crew: Crew | None = None
        self._supervisor: Supervisor | None = None
        self._state = State.STARTING
        self._failure: RayparError | None = None
        self._notices: list[str] = []
        self._published: dict[str, Any] = {}
        self._changing = asyncio.Lock()
        self._claimed = False
        self._watchers: list[asyncio.Task[None]] = []
        asyncio.get_event_loop().call_later(ORPHAN_SECONDS, lambda: self._claimed or os._exit(0))

    async def request(self, name: str, *args: Any) -> tuple[Any, RayparError | None]:
        """Run a method for a caller. Errors go back as values, which Ray leaves as they are."""
        try:
            return await getattr(self, name)(*args), None
        except RayparError as error:
            return None, error

    async def next_order(self, crew: int, rank: int, answer: Any) -> Any:
        if self._crew is None or self._crew.number != crew:
            raise WorldClosed("This rank has been replaced.")
        return await self._crew.next_order(rank, answer)

    async def forever(self) -> None:
        """Its result never comes. Whoever awaits it is told when the process that asked for it dies."""
        await asyncio.Event().wait()

    async def start(self, owner: list[Any]) -> list[RankInfo]:
        self._claimed = True
        self._self = ray.get_runtime_context().current_actor
        self._never = self._self.forever.remote()
        self._watchers = [asyncio.create_task(self._outlive(each)) for each in owner]
        return await self._new_crew()

    async def restart(self, caller: str) -> tuple[Grant, dict[str, Recipe]]:
        if self._state is State.CLOSED:
            raise self._closed()
        await self._new_crew()
        return await self.rebuild(caller)

    async def rebuild(self, caller: str) -> tuple[Grant, dict[str, Recipe]]:
        """Give the caller the turn for long enough to build the objects again."""
        calls = sum(1 + recipe.dropped for recipe in self._recipes.values())
        return await self.acquire(caller, calls), self._recipes

    async def close(self) -> None:
        self._state = State.CLOSED
        await self._end_crew(self._closed())

    async def acquire(self, caller: str, calls: int = 1) -> Grant:
        return await (await self._supervised()).acquire(caller, calls)

    async def inspect(self, ticket: Ticket) -> Report:
        supervisor = await self._supervised()
        if ticket.turn >> 32 != supervisor.crew.number:
            return Report(self._restarted(), finished=True, replaced_for=time.monotonic() - self._replaced_at)
        return await supervisor.inspect(ticket)

    async def cancel(self, ticket: Ticket) -> Report:
        await (await self._supervised()).cancel(ticket)
        return await self.inspect(ticket)

    async def check(self, seconds: float) -> None:
        await (await self._supervised()).check(seconds)

    async def stacks(self) -> list[str]:
        return await (await self._supervised()).crew.stacks()

    async def vitals(self) -> tuple[str, dict[int, Vitals]]:
        return str((await self.summary()).state), await self._crew.vitals() if self._crew else {}

    async def progress(self) -> str:
        return self._crew.progress() if self._crew else "reserving resources"

    async def notices(self) -> list[str]:
        return [self._notices.pop(0) for _ in range(len(self._notices))]

    async def summary(self) -> Summary:
        supervisor = self._supervisor if self._state is State.READY else None
        problem = supervisor.broken_by if supervisor else self._failure
        state, ranks = (supervisor.state, supervisor.crew.infos) if supervisor else (self._state, [])
        return Summary(self._options, state, ranks, self._since, str(problem or "").partition("\n")[0])

    async def remember(self, key: str, recipe: Recipe) -> None:
        self._recipes[key] = recipe
        if self._options.detached:
            # Large arguments belong to the job that put them, and would be lost with it. Take copies, still pickled.
            parcels = [each for task in recipe.tasks for each in (task.common, *task.own)]
            copies = {each: ray.put(await each) for each in set(filter(_is_ref, parcels))}

            def own(parcel: Any) -> Any:
                return copies[parcel] if _is_ref(parcel) else parcel

            recipe.tasks = [task._replace(common=own(task.common), own=[*map(own, task.own)]) for task in recipe.tasks]

    async def forget(self, key: str) -> None:
        forget(self._recipes, key)

    async def publish(self, name: str, description: Any) -> None:
        self._published[name] = description

    async def published(self, name: str) -> Any:
        if name not in self._published:
            hint = did_you_mean(str(name), map(str, self._published))
            raise UsageError(f"Nothing is published as {name!r}.{hint} world.publish(name, handle) does that.")
        return self._published[name]

    async def _supervised(self) -> Supervisor:
        if self._state is State.STARTING:
            async with self._changing:
                pass
        if self._state is State.CLOSED:
            raise self._closed()
        if self._supervisor is None:
            raise self._failure or RayparError(f"World {self._options.name!r} is still starting.")
        return self._supervisor

    async def _new_crew(self) -> list[RankInfo]:
        async with self._changing:
            self._state, self._failure = State.STARTING, None
            await self._end_crew(self._restarted())
            self._replaced_at = time.monotonic()
            try:
                reservation = await asyncio.to_thread(placement.reserve, self._options, self._notices.append)
                # The number is in every turn's, so a ticket for other processes is never taken for one of these.
                crew = self._crew = Crew(time.time_ns() // 10**6 % 2**30, self._options, reservation)
                await crew.start(self._self, self._never, self._notices.append)
            except RayparError as error:
                await self._end_crew(error)
                self._state = State.BROKEN
                self._failure = type(error)(f"{error}\nThe world has no ranks now. {RESTART}", **vars(error))
                raise
            self._supervisor, self._state = Supervisor(crew), State.READY
            return crew.infos

    async def _end_crew(self, why: RayparError) -> None:
        if self._supervisor is not None:
            self._supervisor.retire(why)
        self._supervisor = None
        if self._crew is not None:
            await self._crew.stop()
        self._crew = None

    async def _outlive(self, owner: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await owner
        await self.close()
        ray.kill(self._self)

    def _closed(self) -> WorldClosed:
        return WorldClosed(f"World {self._options.name!r} is closed. Launch a new one.")

    def _restarted(self) -> RankDied:
        reason = "restart() ended it"
        return RankDied("The world was restarted while this call was running.", node="", reason=reason)


def _is_ref(parcel: Any) -> bool:
    return isinstance(parcel, ray.ObjectRef)
