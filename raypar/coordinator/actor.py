"""The coordinator actor: a world's control plane. It imports no torch and carries no tensors."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import ray

from raypar.cluster import exit_handlers, placement, snapshot_store_names
from raypar.cluster.logs import log_to_file
from raypar.comm.usage import Times
from raypar.coordinator import group_states
from raypar.coordinator.lifecycle.moves import Moves
from raypar.coordinator.lifecycle.transitions import Closed, GroupRunning, Lifecycle, StartFailed, Starting
from raypar.coordinator.state import commits
from raypar.coordinator.state.snapshot_replication import SnapshotStores
from raypar.coordinator.state.snapshot_store import SnapshotStore
from raypar.coordinator.state.world_record import Owner, WorldRecord
from raypar.errors import RankDied, RayparError, UsageError, WorldClosed, did_you_mean
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import CallId, Output, Task
from raypar.protocol.commands import Command, CommandAnswer, GetTimes, Heartbeat, Terminate, Vitals
from raypar.protocol.debugger import DebugCommand, DebuggerPrompt
from raypar.protocol.leases import CallReport, Lease, Result, Status, Summary
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.registry import Published, Recipe, Registry
from raypar.protocol.state import LogEntry, Receipt, RestorePlan, SnapshotPart, SnapshotPlan, Verdict
from raypar.rpc import actors
from raypar.util.messages import HEALS, headline

P = ParamSpec("P")
R = TypeVar("R")
ORPHAN_SECONDS = 60.0  # A coordinator that nobody starts within this has lost its launcher, and exits.
OUTPUT_SECONDS = 5.0

log = logging.getLogger(__name__)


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
    """Answers the requests of callers and workers, and passes each to the part that handles it.

    It is always a detached actor, and watches its owner itself. Ray frees a placement group when the detached actor
    that made it dies. That of any other actor stays until the job ends, so a world launched in a Serve replica or a
    Tune trial would leak it.
    """

    def __init__(self, options: LaunchOptions, registry: Registry) -> None:
        exit_handlers.end_with_raylet()
        self._options = options
        self._registry = registry
        self._since = time.time()
        self._closing = asyncio.Lock()
        self._owner_watch: list[asyncio.Task[None]] = []
        self._set_up = asyncio.Event()
        self._has_closed = asyncio.Event()
        self._orphan_timer = asyncio.get_event_loop().call_later(ORPHAN_SECONDS, os._exit, 0)
        if options.heals and actors.facts(ray.get_runtime_context().current_actor)["NumRestarts"]:
            self._resuming = asyncio.ensure_future(self._resume())

    # What workers call.

    async def next_command(self, group: int, rank: int, answer: CommandAnswer | None) -> tuple[int, Command[Any]]:
        """Take a worker's answer to its last command, and return the next once there is one."""
        if not self._set_up.is_set() or self._world.group is None or self._world.group.id != group:
            raise WorldClosed("This rank has been replaced.")
        return await self._world.group.next_command(rank, answer)

    async def heartbeat(self, group: int, rank: int, heartbeat: Heartbeat) -> None:
        if self._set_up.is_set() and self._world.group is not None and self._world.group.id == group:
            self._world.group.note_heartbeat(rank, heartbeat)

    async def until_dissolved(self, group: int) -> None:
        """Return when this worker group ends. Each worker's lifeline waits for that."""
        if self._world.group is not None and self._world.group.id == group:
            await self._world.group.processes.dissolved.wait()

    async def plan_snapshot(self, group: int, rank: int, modules: Sequence[str]) -> SnapshotPlan:
        self._world.pool.modules = modules or self._world.pool.modules
        return await self._of_group(group).commits.plan_snapshot(rank)

    async def plan_restore(self, group: int, rank: int) -> RestorePlan:
        return await self._of_group(group).commits.plan_restore(rank)

    # What callers call.

    @request
    async def start(self, owner: Sequence[Ref[None]], is_launcher: bool, is_first: bool) -> Summary:
        """Start the ranks.

        `owner` is empty for a detached world. Otherwise it has the starting process's result of `until_closed`.
        """
        await self._take_over(Owner(owner, is_launcher), is_first)
        self._begin(None)
        return await self._started()

    @request
    async def restart(self) -> Summary:
        await self._set_up.wait()
        if isinstance(self._world.phase, Closed):
            raise self._world.closed()
        self._world.record.note("restart", (), "restart() was called.")
        self._world.start()
        return await self._started()

    @request
    async def resize(self, layout: Geometry) -> None:
        """Begin a move to another layout."""
        await self._set_up.wait()
        await self._moves.resize(layout)

    @request
    async def close(self) -> dict[int, Output]:
        """End the world. Returns what the ranks wrote as they exited."""
        return await self._close(with_snapshot_stores=True)

    @request
    async def finish_saves(self) -> str:
        """Wait for a checkpoint that is being written in the background. Returns why it is not whole, if it is not."""
        phase = self._world.phase
        return await phase.supervisor.group.finish_saves() if isinstance(phase, GroupRunning) else ""

    @request
    async def terminate(self) -> None:
        """Pass SIGTERM on to the script that the ranks run."""
        (await self._running()).supervisor.group.tell(Terminate())

    @request
    async def ping(self) -> None:
        pass

    @request
    async def acquire(self, caller: str, abandoned: CallId | None, calls: int = 1) -> Lease:
        """Give a caller the lease, for at least so many `calls`.

        `abandoned` is a call that this caller has cancelled. That request may have been lost, or be yet to arrive.
        """

        async def grant(running: GroupRunning) -> Lease:
            if abandoned is not None:
                await running.supervisor.cancel(abandoned)
            self._moves.go_back_if_failed(running)
            lease = await running.supervisor.acquire(caller, calls, running.commits.upkeep_for)
            return lease._replace(gone=self._world.record.gone)

        return await self._despite_changes(grant)

    @request
    async def poll(self, call: CallId, suspect: bool) -> CallReport:
        """Report on a call, even one of a worker group that has ended."""
        await self._set_up.wait()
        phase = self._world.phase
        if isinstance(phase, GroupRunning) and call.lease >> 32 == phase.supervisor.group.id:
            report = await phase.supervisor.poll(call, suspect)
            if not phase.supervisor.history.ended_before(call):
                return report
            return replace(report, root_cause=None)
        if isinstance(phase, Closed):
            raise self._world.closed()
        why, at, history = self._world.ended
        if history.ended_before(call):
            return CallReport(finished=True, refused=True)
        return CallReport(history.root_cause(call) or why, finished=True, replaced_for=time.monotonic() - at)

    @request
    async def commit(self, entry: LogEntry) -> Receipt:
        """Make a call that has changed state count."""
        return await (await self._running()).commits.commit(entry)

    @request
    async def verdict(self, caller: str, call: CallId) -> Receipt:
        """Say whether a call that was committed has come to count."""
        return await (await self._running()).commits.verdict(caller, call)

    @request
    async def commit_upkeep(self, call: CallId, results: Sequence[Any]) -> Receipt:
        """Make a snapshot or a restore count. `results` are by rank: a snapshot's parts, or whether a restore was exact."""
        running = await self._running()
        if isinstance(results[0], SnapshotPart):
            receipt = await running.commits.commit_snapshot(call, results)
        else:
            receipt = await running.commits.commit_restore(call, all(results))
        return receipt if self._world.phase is running else Receipt(Verdict.REFUSED)

    @request
    async def restore_failed(self, rank: int, why: str, is_unmappable: bool) -> bool:
        """Take note that a restore has failed.

        Returns whether the caller is to try again. The state may then be under a smaller layout, or lack an object.
        """
        running = await self._running()
        snapshot = self._world.record.ledger.snapshot
        if snapshot is None or snapshot.layout == self._world.record.layout:
            return running.commits.restore_failed(rank, why)
        return not is_unmappable and self._moves.shrink_further(why)

    @request
    async def output(self, ranks: Collection[int]) -> dict[int, Output]:
        """Wait for the output that is due from these ranks, and return all that has come."""
        await self._set_up.wait()
        if (group := self._world.group) is None:
            return {}
        if due := [answer for rank, answer in group.output_due().items() if rank in ranks]:
            await asyncio.wait(due, timeout=OUTPUT_SECONDS)
        return group.take_output()

    @request
    async def cancel(self, call: CallId) -> None:
        await (await self._running()).supervisor.cancel(call)

    @request
    async def check(self, seconds: float, replace_frozen: bool) -> None:
        await self._despite_changes(lambda running: running.supervisor.check(seconds, replace_frozen))

    @request
    async def stacks(self) -> list[str]:
        group = (await self._running()).supervisor.group
        return list((await group.stacks(group.ranks)).values())

    @request
    async def debug(
        self, command: DebugCommand, ranks: Collection[int]
    ) -> tuple[dict[int, DebuggerPrompt], dict[int, Output]]:
        """Pass a command on to the ranks' debuggers.

        Returns the prompts of the ranks that answer or are gone, and what their programs have written meanwhile.
        """
        supervisor = (await self._running()).supervisor
        group = supervisor.group
        supervisor.hold()

        def alive() -> set[int]:
            return {rank for rank in ranks if rank in group.ranks and group.members[rank].alive}

        prompts = await group.ask(replace(command, with_output=True), 1.0 + group.answer_seconds(), alive())
        return prompts | dict.fromkeys(set(ranks) - alive(), DebuggerPrompt()), group.take_output()

    @request
    async def hold(self) -> None:
        """Take note that somebody is at the debugger's prompt, so that no wait times out."""
        (await self._running()).supervisor.hold()

    @request
    async def vitals(self) -> tuple[Summary, dict[int, Vitals]]:
        summary = await self.summary()
        return summary, await self._world.group.vitals() if self._world.group else {}

    @request
    async def times(
        self, seconds: float, periods: int
    ) -> tuple[Summary, dict[int, Vitals], dict[int, Sequence[Times]]]:
        """Return the ranks' times, for the `seconds` up to the end of the latest call."""
        group = (await self._running()).supervisor.group
        summary = await self.summary()
        vitals = await group.vitals()
        ago = min(
            (rank_vitals.idle_for for rank_vitals in vitals.values() if rank_vitals.idle_for is not None), default=0.0
        )
        answering = [rank for rank, rank_vitals in vitals.items() if rank_vitals.state not in ("silent", "dead")]
        return summary, vitals, await group.ask(GetTimes(seconds, ago, periods), 2 + group.answer_seconds(), answering)

    @request
    async def describe(self) -> Summary:
        return await self.summary()

    @request
    async def remember(self, key: str, recipe: Recipe) -> None:
        """Keep the recipe of an object that has been spawned, for restarts."""
        await self._set_up.wait()
        self._registry.recipes[key] = recipe
        if self._options.detached:
            recipe.tasks, recipe.portable = await commits.by_value(recipe.tasks, recipe.portable)
        await self._world.back_up()

    @request
    async def forget(self, key: str) -> None:
        await self._set_up.wait()
        self._world.record.forget(key)
        await self._world.back_up()

    @request
    async def recipes(self) -> dict[str, Recipe]:
        """Return the recipes of the objects that are not stateful, for a restart to build.

        Stateful ones come back from the snapshot.
        """
        record = self._world.record
        restored = record.ledger.snapshot.recipes if record.ledger.snapshot else {}
        return {
            key: recipe
            for key, recipe in self._registry.recipes.items()
            if not (recipe.stateful or key in record.gone or (key in restored and not recipe.dropped))
        }

    @request
    async def publish(self, name: str, published: Published) -> None:
        await self._set_up.wait()
        self._registry.published[name] = published
        await self._world.back_up()

    @request
    async def published(self, name: str) -> Published:
        await self._set_up.wait()
        if name not in self._registry.published:
            hint = did_you_mean(str(name), map(str, self._registry.published))
            raise UsageError(f"Nothing is published as {name!r}.{hint} world.publish(name, handle) does that.")
        return self._registry.published[name]

    @request
    async def link_store(self) -> tuple[str, int]:
        """Return the address of a rendezvous store for links, which outlives the ranks."""
        await self._set_up.wait()
        return await actors.call(
            await self._world.snapshot_stores.home(), SnapshotStore.host_store, self._options.start_timeout
        )

    @request
    async def remember_link(self, name: str, tasks: Sequence[Task]) -> None:
        await self._set_up.wait()
        self._world.record.links[name] = tasks
        await self._world.back_up()

    async def summary(self) -> Summary:
        """Describe the world: its options, status, ranks and events."""
        await self._set_up.wait()
        world = self._world
        summary = Summary(
            world.options, Status.CLOSED, [], self._since, "", world.record.events, len(world.pool.spares)
        )
        match world.phase:
            case GroupRunning(supervisor):
                state = supervisor.state
                problem = headline(state.error) if isinstance(state, group_states.Broken) else ""
                return summary._replace(
                    status=group_states.status_of(state), ranks=supervisor.group.processes.infos, problem=problem
                )
            case StartFailed(error):
                return summary._replace(status=Status.BROKEN, problem=headline(error))
            case Starting(status):
                return summary._replace(
                    status=status, problem=headline(world.ended.why) if status is Status.HEALING else ""
                )
        return summary

    async def progress(self) -> str:
        await self._set_up.wait()
        return self._world.pool.steps.progress()

    async def notices(self) -> list[str]:
        """New warnings about placement. A caller that waits asks for them, to see that the coordinator is alive."""
        notices = list(self._world.notices) if self._set_up.is_set() else []
        if notices:
            del self._world.notices[: len(notices)]  # Another thread may have added one just now.
        return notices

    async def forever(self) -> None:
        """Never return. Whoever awaits the result is told when the process that asked for it dies."""
        await asyncio.Event().wait()

    async def until_closed(self) -> None:
        """As `forever`, but return when the world closes, so that Ray does not log that it will be tried again."""
        await self._has_closed.wait()

    async def _take_over(self, owner: Owner | None, is_first: bool) -> bool:
        """Set this process up as the world's coordinator.

        Returns whether it has found the record of a coordinator that has died.
        """
        self._orphan_timer.cancel()
        log_to_file(f"{self._options.name}-coordinator.log")
        self._handle: Actor[Coordinator] = ray.get_runtime_context().current_actor
        never = actors.call(self._handle, Coordinator.forever)
        snapshot_stores = SnapshotStores(self._options, never, owner)
        found = None if is_first else await snapshot_stores.take_over()
        record = found or WorldRecord(self._options.layout, self._options.layout, self._registry)
        if found is None and any(recipe.stateful for recipe in self._registry.recipes.values()):
            record.lose_state("the coordinator has died, and so has the actor that had a copy of its log")
        self._registry = record.registry
        self._world = Lifecycle(self._options, record, snapshot_stores, self._handle)
        self._moves = Moves(self._world)
        if not is_first:
            self._world.record.note("death", (), "The coordinator, and all ranks with it.")
        return found is not None

    async def _resume(self) -> None:
        """After Ray has restarted this actor, go on from the dead one's record with new ranks."""
        if not await self._take_over(None, is_first=False):
            ray.kill(self._handle)  # Without the record it could not tell when the world's owner has gone.
            return
        await asyncio.to_thread(placement.release_all, self._options)
        reason = "the coordinator died"
        self._begin(RankDied(f"The coordinator died, and the ranks with it. {HEALS}", node="", reason=reason))

    def _begin(self, death: RankDied | None) -> None:
        owner = self._world.snapshot_stores.owner
        assert owner is not None
        self._owner_watch = [asyncio.create_task(self._end_with(ref, owner.is_launcher)) for ref in owner.refs]
        self._world.start(death)
        self._set_up.set()
        if self._options.heals:
            self._moves.watch()

    async def _started(self) -> Summary:
        try:
            await self._running()
        except RayparError:
            if isinstance(phase := self._world.phase, StartFailed) and isinstance(phase.cause, RayparError):
                raise phase.cause from None
            raise
        return await self.summary()

    async def _running(self) -> GroupRunning:
        await self._set_up.wait()
        return await self._world.running()

    async def _despite_changes(self, action: Callable[[GroupRunning], Awaitable[R]]) -> R:
        """Run `action` on the current worker group. If a death or a move ends that meanwhile, ask the next one."""
        while True:
            running = await self._running()
            try:
                return await action(running)
            except RankDied:
                if await self._running() is running:
                    raise

    def _of_group(self, group: int) -> GroupRunning:
        phase = self._world.phase
        if not isinstance(phase, GroupRunning) or phase.supervisor.group.id != group:
            raise WorldClosed("This rank has been replaced.")
        return phase

    async def _close(self, with_snapshot_stores: bool) -> dict[int, Output]:
        log.info("World %r is closing", self._options.name)
        await self._set_up.wait()
        async with self._closing:
            self._has_closed.set()
            output = await self._world.close()
            if with_snapshot_stores and self._world.snapshot_stores.by_node:
                await asyncio.to_thread(snapshot_store_names.end_snapshot_stores, self._options.identity)
        return output

    async def _end_with(self, owner: Ref[None], is_launcher: bool) -> None:
        """Close the world if the process that started it dies."""
        with contextlib.suppress(ray.exceptions.RayError):
            await owner
            return
        log.info("The process that started the coordinator of world %r is gone", self._options.name)
        await self.finish_saves()
        await self._close(with_snapshot_stores=is_launcher)  # Else the launcher may yet restart it.
        ray.kill(self._handle)
