"""A caller's requests to the coordinator. Every wait here watches for the coordinator's death or silence."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypar.cluster import snapshot_store_names
from raypar.comm.usage import Times
from raypar.coordinator.actor import Coordinator
from raypar.errors import CheckpointError, PlacementWarning, RankDied, RayparError, UsageError, WorldClosed
from raypar.ipc.polling import wait_until
from raypar.layout.geometry import Geometry
from raypar.patches import ray_internals
from raypar.protocol.calls import CallId, Output, Task
from raypar.protocol.commands import Vitals
from raypar.protocol.debugger import DebugCommand, DebuggerPrompt
from raypar.protocol.leases import NAMESPACE, CallReport, Lease, Result, Summary
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.registry import Published, Recipe, Registry
from raypar.protocol.state import LogEntry, Receipt
from raypar.rpc import actors
from raypar.rpc.actors import call
from raypar.util.messages import RESTART
from raypar.util.sources import callers_stacklevel
from raypar.world import discovery
from raypar.world.display.progress import Tell

R = TypeVar("R")
Request = Callable[[Actor[Coordinator]], Ref[Result[R]]]
Tick = Callable[[], None]  # Is called again and again during a wait, and may raise to give it up.

TICK_SECONDS = 0.05
PING_SECONDS = 1.0
SILENCE_SECONDS = 30.0
MOST_RESTARTS = 1000  # Of the coordinator of a world that heals.
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.RuntimeEnvSetupError)

log = logging.getLogger(__name__)


def no_tick() -> None:
    pass


class CoordinatorClient:
    """One process's way to its coordinator. Most methods are the `Coordinator`'s of the same name."""

    def __init__(self, options: LaunchOptions, coordinator: Actor[Coordinator] | None = None) -> None:
        """With no `coordinator`, this process is to `start` one, and is the world's owner."""
        self.options = options
        self.is_owner = coordinator is None
        self.closed = False
        self.node: str = "" if actors.is_client() else ray.get_runtime_context().get_node_id()
        if coordinator is not None:
            self.coordinator = coordinator
        self._ray = ray_internals.global_worker
        self._core_worker = getattr(self._ray, "core_worker", None)

    def start(self, registry: Registry, tell: Tell | None = None) -> Summary:
        """Start a coordinator, and through it the ranks."""
        is_first = not hasattr(self, "coordinator")
        coordinator = self.coordinator = self._create(registry)
        try:
            # The coordinator awaits this ref, which fails when the process that owns it dies.
            self._owner_refs = (
                [] if self.options.detached else [actors.call_again_and_again(coordinator, Coordinator.until_closed)]
            )
            started = call(coordinator, Coordinator.start, self._owner_refs, self.is_owner, is_first)
            try:
                result = self._wait(coordinator, started, self._progress_tick(tell), self.options.start_timeout)
                self._show_notices()
            except _DEATHS as death:
                raise self._lost(actors.ray_reason(str(death))) from None
            return result.get()
        except BaseException:
            ray.kill(coordinator)
            if is_first and self.options.heals:
                snapshot_store_names.end_snapshot_stores(self.options.identity)
            raise

    def restart(self, tell: Tell | None) -> Summary:
        summary = self._ask(lambda actor: call(actor, Coordinator.restart), self._progress_tick(tell))
        with contextlib.suppress(ray.exceptions.RayError):
            self._show_notices()
        return summary

    @contextlib.contextmanager
    def after_saves(self) -> Iterator[None]:
        """Wait for a save in the background before a block that ends ranks, and raise its failure after that block."""
        problem = self._ask(lambda actor: call(actor, Coordinator.finish_saves))
        yield
        if problem:
            raise CheckpointError(problem)

    def acquire(self, caller: str, abandoned: CallId | None, tick: Tick, calls: int = 1) -> Lease:
        return self._ask(lambda actor: call(actor, Coordinator.acquire, caller, abandoned, calls), tick)

    def recipes(self) -> dict[str, Recipe]:
        return self._ask(lambda actor: call(actor, Coordinator.recipes))

    def resize(self, layout: Geometry, tick: Tick) -> None:
        self._ask(lambda actor: call(actor, Coordinator.resize, layout), tick)

    def commit(self, entry: LogEntry) -> Receipt:
        return self._ask(lambda actor: call(actor, Coordinator.commit, entry))

    def verdict(self, caller: str, call_id: CallId) -> Receipt:
        return self._ask(lambda actor: call(actor, Coordinator.verdict, caller, call_id))

    def commit_upkeep(self, call_id: CallId, results: Sequence[Any]) -> Receipt:
        return self._ask(lambda actor: call(actor, Coordinator.commit_upkeep, call_id, results))

    def restore_failed(self, rank: int, why: str, is_unmappable: bool) -> bool:
        return self._ask(lambda actor: call(actor, Coordinator.restore_failed, rank, why, is_unmappable))

    def link_store(self) -> tuple[str, int]:
        return self._ask(lambda actor: call(actor, Coordinator.link_store))

    def remember_link(self, name: str, tasks: Sequence[Task]) -> None:
        self._ask(lambda actor: call(actor, Coordinator.remember_link, name, tasks))

    def summary(self) -> Summary:
        return self._ask(lambda actor: call(actor, Coordinator.describe))

    def poll(self, call_id: CallId, suspect: bool, tick: Tick) -> CallReport:
        return self._ask(lambda actor: call(actor, Coordinator.poll, call_id, suspect), tick)

    def output(self, ranks: Collection[int], tick: Tick) -> dict[int, Output]:
        return self._ask(lambda actor: call(actor, Coordinator.output, ranks), tick)

    def cancel(self, call_id: CallId) -> None:
        """Ask for a call to be stopped, without waiting."""
        if self.is_open():
            call(self.coordinator, Coordinator.cancel, call_id)

    def terminate(self) -> None:
        self._ask(lambda actor: call(actor, Coordinator.terminate))

    def check(self, seconds: float, replace_frozen: bool = False) -> None:
        self._ask(lambda actor: call(actor, Coordinator.check, seconds, replace_frozen))

    def stacks(self) -> list[str]:
        return self._ask(lambda actor: call(actor, Coordinator.stacks))

    def debug(
        self, command: DebugCommand, ranks: Collection[int]
    ) -> tuple[dict[int, DebuggerPrompt], dict[int, Output]]:
        return self._ask(lambda actor: call(actor, Coordinator.debug, command, ranks))

    def hold(self) -> None:
        """Say that somebody is at the debugger's prompt. Does not wait."""
        if self.is_open():
            call(self.coordinator, Coordinator.hold)

    def vitals(self) -> tuple[Summary, dict[int, Vitals]]:
        return self._ask(lambda actor: call(actor, Coordinator.vitals), silence=5.0)

    def times(self, seconds: float, periods: int) -> tuple[Summary, dict[int, Vitals], dict[int, Sequence[Times]]]:
        return self._ask(lambda actor: call(actor, Coordinator.times, seconds, periods))

    def remember(self, key: str, recipe: Recipe) -> None:
        self._ask(lambda actor: call(actor, Coordinator.remember, key, recipe))

    def forget(self, key: str) -> None:
        """Say that an object has been dropped, without waiting."""
        if self.is_open():
            call(self.coordinator, Coordinator.forget, key)

    def publish(self, name: str, published: Published) -> None:
        self._ask(lambda actor: call(actor, Coordinator.publish, name, published))

    def published(self, name: str) -> Published:
        return self._ask(lambda actor: call(actor, Coordinator.published, name))

    def is_alive(self) -> bool:
        try:
            self._ask(lambda actor: call(actor, Coordinator.ping), silence=10.0)
        except RankDied:
            return False
        return True

    def close(self) -> None:
        if self.is_open():
            self.closed = True
            if not discovery.shut_down(self.coordinator):
                snapshot_store_names.end_snapshot_stores(self.options.identity)

    def is_open(self) -> bool:
        """Whether the world can still be called.

        False also after `ray.shutdown()`. A Ray call then would start a new Ray unasked.
        """
        return not self.closed and getattr(self._ray, "core_worker", None) is self._core_worker

    def require_open(self) -> None:
        if not self.is_open():
            why = "is closed" if self.closed else "ended with ray.shutdown()"
            raise WorldClosed(f"World {self.options.name!r} {why}. Launch a new one.")

    def _create(self, registry: Registry) -> Actor[Coordinator]:
        """Start the coordinator's actor, on this process's node."""
        options = self.options
        factory: Any = ray.remote(
            num_cpus=0,
            lifetime="detached",
            namespace=NAMESPACE,
            name=options.name,
            max_concurrency=2 * options.layout.world_size + 10_000,
            max_restarts=MOST_RESTARTS if options.heals else 0,
            enable_task_events=False,  # Else Ray would keep a record of every heartbeat.
            # Ray puts an actor of no CPUs on a random node if its affinity is only soft.
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False) if self.node else "DEFAULT",
            runtime_env=dict(options.runtime_env or {}),
        )(Coordinator)
        try:
            coordinator: Actor[Coordinator] = factory.remote(options, registry)
        except ray.exceptions.ActorAlreadyExistsError:
            raise UsageError(
                f"A world named {options.name!r} is running. Choose another name, pass replace=True, "
                f"or end it: `raypar stop {options.name}`."
            ) from None
        return coordinator

    def _ask(self, request: Request[R], tick: Tick = no_tick, silence: float = SILENCE_SECONDS) -> R:
        """Make a request, and wait for as long as the coordinator shows a sign of life every `silence` seconds."""
        results: list[Result[R]] = []
        unavailable_since = math.inf

        def attempt() -> bool:
            nonlocal unavailable_since
            self.require_open()
            coordinator = self.coordinator
            try:
                results.append(self._wait(coordinator, request(coordinator), tick, silence))
            except ray.exceptions.ActorUnavailableError:  # Ray has yet to decide whether it is dead.
                unavailable_since = min(unavailable_since, time.monotonic())
                if time.monotonic() - unavailable_since > silence:
                    raise self._lost("it cannot be reached") from None
            except _DEATHS as death:
                self.require_open()
                if coordinator is self.coordinator and not self._find_successor():
                    raise self._lost(actors.ray_reason(str(death))) from None
            return bool(results)

        wait_until(attempt, math.inf, TICK_SECONDS)
        return results[0].get()

    def _wait(self, coordinator: Actor[Coordinator], ref: Ref[R], tick: Tick, silence: float) -> R:
        """Wait for one result. Raises if the coordinator dies, or does not answer pings for `silence` seconds."""
        ping: Ref[list[str]] | None = None
        heard_at = time.monotonic()

        def has_come() -> bool:
            nonlocal ping, heard_at
            if actors.ready([ref], TICK_SECONDS):
                return True
            self.require_open()
            tick()
            if ping is None and time.monotonic() - heard_at > PING_SECONDS:
                ping = call(coordinator, Coordinator.notices)
            elif ping is not None and actors.ready([ping], 0):
                _warn(actors.get(ping))
                ping = None
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > silence:
                raise self._lost(f"it has not answered for {silence:g} s")
            return False

        wait_until(has_come, math.inf, longest_pause=0)
        return actors.get(ref)

    def _progress_tick(self, tell: Tell | None) -> Tick:
        """Passes on how far a start has come."""
        asked: list[Ref[str]] = []

        def tick() -> None:
            if not asked:
                asked.append(call(self.coordinator, Coordinator.progress))
            elif tell and actors.ready(asked, 0):
                with contextlib.suppress(ray.exceptions.RayError):
                    tell(actors.get(asked.pop()))

        return tick if tell else no_tick

    def _show_notices(self) -> None:
        _warn(self._wait(self.coordinator, call(self.coordinator, Coordinator.notices), no_tick, SILENCE_SECONDS))

    def _find_successor(self) -> bool:
        """Look for a coordinator that another process's restart() has put in the dead one's place."""
        try:
            coordinator, summary = discovery.find(self.options.name)
        except RayparError:
            return False
        if summary.options.identity != self.options.identity:
            self.closed = True
            raise WorldClosed(
                f"World {self.options.name!r} has been replaced by a later launch of that name."
            ) from None
        if coordinator == self.coordinator:
            return False
        log.info("World %r has a new coordinator", self.options.name)
        self.coordinator = coordinator
        return True

    def _lost(self, reason: str) -> RayparError:
        """Make the error for a coordinator that is gone."""
        if "ray.kill" in reason and not self.is_owner:
            return WorldClosed(f"World {self.options.name!r} has been closed by another process.")
        message = f"The coordinator of world {self.options.name!r} is gone, and its ranks with it: {reason}\n{RESTART}"
        return RankDied(message, node="", reason=reason)


def _warn(notices: list[str]) -> None:
    for notice in notices:
        warnings.warn(notice, PlacementWarning, stacklevel=callers_stacklevel())
