"""A caller's line to the coordinator. Every wait on it watches for the coordinator's death or silence."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypar.coordinator.actor import Coordinator, Summary
from raypar.coordinator.root_causes import RESTART, ray_reason
from raypar.errors import PlacementWarning, RankDied, RayparError, UsageError, WorldClosed, did_you_mean
from raypar.protocol.calls import NAMESPACE, RankInfo, Recipe
from raypar.protocol.options import Options
from raypar.world.display.progress import Tell

TICK_SECONDS = 0.05
PING_SECONDS = 1.0
SILENCE_SECONDS = 30.0
CLOSE_SECONDS = 20.0


class Link:
    def __init__(self, options: Options, coordinator: Any = None, owner: bool = False) -> None:
        self.options, self.coordinator, self.owner = options, coordinator, owner
        self.closed = self._replaced = False
        self._worker = ray._private.worker.global_worker
        self._ray = getattr(self._worker, "core_worker", None)
        self.node: str = "" if is_client() else ray.get_runtime_context().get_node_id()

    def start(self, recipes: dict[str, Recipe], tell: Tell | None = None) -> list[RankInfo]:
        """Start a coordinator, and through it the ranks."""
        options = self.options
        here = NodeAffinitySchedulingStrategy(self.node, soft=True) if self.node else "DEFAULT"
        factory: Any = ray.remote(
            num_cpus=0,
            lifetime="detached",
            namespace=NAMESPACE,
            name=options.name,
            max_concurrency=2 * options.layout.world_size + 10_000,
            scheduling_strategy=here,
            runtime_env=dict(options.runtime_env or {}),
        )(Coordinator)
        try:
            self.coordinator = factory.remote(options, recipes)
        except ray.exceptions.ActorAlreadyExistsError:
            raise UsageError(
                f"A world named {options.name!r} is running. Choose another name, pass replace=True, "
                f"or end it: `raypar stop {options.name}`."
            ) from None
        try:
            self._lifeline = [] if options.detached else [self.coordinator.forever.remote()]
            infos: list[RankInfo] = self.ask(
                "start", self._lifeline, tick=self.reporter(tell), silence=options.start_timeout, notices=True
            )
        except BaseException:
            ray.kill(self.coordinator)
            raise
        return infos

    def reporter(self, tell: Tell | None) -> Callable[[], None] | None:
        """A `tick` that passes on how far a start has come."""
        asked: list[Any] = []

        def tick() -> None:
            if not asked:
                asked.append(self.coordinator.progress.remote())
            elif tell and ray.wait(asked, timeout=0)[0]:
                with contextlib.suppress(ray.exceptions.RayError):
                    tell(ray.get(asked.pop()))

        return tick if tell else None

    def ask(
        self,
        name: str,
        *args: Any,
        tick: Callable[[], None] | None = None,
        silence: float = SILENCE_SECONDS,
        notices: bool = False,
    ) -> Any:
        """Make a request, and wait for as long as the coordinator shows signs of life. `tick` may raise to give up."""
        while True:
            self.require_open()
            coordinator = self.coordinator
            try:
                value, error = self._wait(coordinator, coordinator.request.remote(name, *args), tick, silence, notices)
            except ray.exceptions.ActorUnavailableError:
                time.sleep(TICK_SECONDS)  # Ray has yet to decide whether it is dead.
                if (silence := silence - TICK_SECONDS) < 0:
                    raise self._lost("it cannot be reached") from None
            except (
                ray.exceptions.RayActorError,
                ray.exceptions.OutOfMemoryError,
                ray.exceptions.RuntimeEnvSetupError,
            ) as death:
                self.require_open()
                if name == "start" or (coordinator is self.coordinator and not self._relink()):
                    raise self._lost(ray_reason(str(death))) from None
            else:
                if error is not None:
                    raise error
                return value

    def tell(self, name: str, *args: Any) -> None:
        if self.is_open():
            self.coordinator.request.remote(name, *args)

    def close(self) -> None:
        if not self.is_open():
            return
        self.closed = True
        shut_down(self.coordinator)

    def is_open(self) -> bool:
        """False also after `ray.shutdown()`. A Ray call then would start a new Ray unasked."""
        return not self.closed and getattr(self._worker, "core_worker", None) is self._ray

    def require_open(self) -> None:
        if not self.is_open():
            why = "is closed" if self.closed else "ended with ray.shutdown()"
            raise WorldClosed(f"World {self.options.name!r} {why}. Launch a new one.")

    def _wait(self, coordinator: Any, ref: Any, tick: Callable[[], None] | None, silence: float, notices: bool) -> Any:
        ping, since = None, time.monotonic()
        while not ray.wait([ref], timeout=TICK_SECONDS)[0]:
            self.require_open()
            if tick is not None:
                tick()
            if ping is None and time.monotonic() - since > PING_SECONDS:
                ping = coordinator.notices.remote()
            elif ping is not None and ray.wait([ping], timeout=0)[0]:
                _warn(ray.get(ping))
                ping, since = None, time.monotonic()
            elif time.monotonic() - since > silence:
                raise self._lost(f"it has not answered for {silence:g} s")
        answer = ray.get(ref)
        if notices:
            _warn(ray.get(coordinator.notices.remote()))
        return answer

    def _relink(self) -> bool:
        """Look for a coordinator that another process's restart() has put in the dead one's place."""
        with contextlib.suppress(RayparError):
            coordinator, summary = find(self.options.name)
            self._replaced = summary.options.identity != self.options.identity
            if not self._replaced and coordinator != self.coordinator:
                self.coordinator = coordinator
                return True
        return False

    def _lost(self, reason: str) -> RayparError:
        if self._replaced:
            self.closed = True
            return WorldClosed(f"World {self.options.name!r} has been replaced by a later launch of that name.")
        if "ray.kill" in reason and not self.owner:
            return WorldClosed(f"World {self.options.name!r} has been closed by another process.")
        message = f"The coordinator of world {self.options.name!r} is gone, and its ranks with it: {reason}\n{RESTART}"
        return RankDied(message, node="", reason=reason)


def is_client() -> bool:
    """Whether this process reaches Ray through Ray Client, and so is on no node of the cluster."""
    return bool(ray.util.client.ray.is_connected())


def names() -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return sorted(each["name"] for each in actors if each["namespace"] == NAMESPACE)


def coordinator_of(name: str) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        raise _unknown(name) from None


def find(name: str, seconds: float = 10.0) -> tuple[Any, Summary]:
    """The coordinator of a named world, and what it says of itself."""
    coordinator = coordinator_of(name)
    try:
        return coordinator, ray.get(coordinator.summary.remote(), timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise RayparError(f"The coordinator of world {name!r} has not answered for {seconds:g} s.") from None
    except ray.exceptions.RayError:
        raise _unknown(name) from None


def shut_down(coordinator: Any) -> None:
    """End a world. If its coordinator is frozen, the ranks and the placement group go with it all the same."""
    try:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(coordinator.notices.remote(), timeout=3.0)
            ray.get(coordinator.request.remote("close"), timeout=CLOSE_SECONDS)
    finally:
        ray.kill(coordinator)


def make_way(name: str) -> None:
    """End the world of this name, if there is one, and wait until the name is free."""
    deadline = time.monotonic() + CLOSE_SECONDS
    with contextlib.suppress(ValueError):
        shut_down(ray.get_actor(name, NAMESPACE))
        while time.monotonic() < deadline and ray.get_actor(name, NAMESPACE):
            time.sleep(TICK_SECONDS)


def _unknown(name: str) -> UsageError:
    hint = did_you_mean(name, set(names()) - {name})
    return UsageError(f"No world is named {name!r}.{hint} `raypar status` lists the cluster's worlds.")


def _warn(notices: list[str]) -> None:
    for notice in notices:
        warnings.warn(notice, PlacementWarning, stacklevel=2)
