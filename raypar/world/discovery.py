"""Finding a cluster's worlds by name, and ending them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import ray

from raypar.coordinator.actor import Coordinator
from raypar.errors import CheckpointError, RayparError, UsageError, did_you_mean
from raypar.ipc.polling import wait_until
from raypar.protocol.calls import REPORT, Output
from raypar.protocol.leases import NAMESPACE, Summary
from raypar.protocol.refs import Actor
from raypar.rpc import actors
from raypar.world.display.echo import Echo

CLOSE_SECONDS = 30.0


def names() -> list[str]:
    """List the names of the cluster's worlds."""
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in named if actor["namespace"] == NAMESPACE)


def coordinator_of(name: str) -> Actor[Coordinator]:
    if (coordinator := _look_up(name)) is None:
        raise _unknown(name)
    return coordinator


def find(name: str, seconds: float = 10.0) -> tuple[Actor[Coordinator], Summary]:
    """The coordinator of a named world, and what it says of itself."""
    coordinator = coordinator_of(name)
    try:
        return coordinator, actors.get(actors.call(coordinator, Coordinator.summary), seconds)
    except ray.exceptions.GetTimeoutError:
        raise RayparError(f"The coordinator of world {name!r} has not answered for {seconds:g} s.") from None
    except ray.exceptions.RayError:
        raise _unknown(name) from None


def shut_down(coordinator: Actor[Coordinator]) -> bool:
    """End a world, and return whether its coordinator answered. If not, the ranks and their room go with it.

    It first waits for a save in the background, and raises at the end if that has failed.
    """
    problem = ""
    output: Mapping[int, Output] | None = None
    try:
        with contextlib.suppress(ray.exceptions.RayError):
            actors.get(actors.call(coordinator, Coordinator.ping), 3.0)
            problem = finish_saves(coordinator)
            output = actors.get(actors.call(coordinator, Coordinator.close), CLOSE_SECONDS).get()
    finally:
        ray.kill(coordinator)
    echo = Echo()
    for rank, written in sorted((output or {}).items()):
        echo.write(rank, [part for part in written if part[0] != REPORT])
    echo.flush()
    if problem:
        raise CheckpointError(problem)
    return output is not None


def finish_saves(coordinator: Actor[Coordinator]) -> str:
    """Returns why a save in the background is not whole, if it is not. The coordinator bounds the wait."""
    finishing = actors.call(coordinator, Coordinator.finish_saves)
    while not actors.ready([finishing], 1.0):
        actors.get(actors.call(coordinator, Coordinator.ping), CLOSE_SECONDS)
    return actors.get(finishing).get()


def free_name(name: str) -> None:
    """End the world of this name, if there is one, and wait until the name can be used again."""
    if (coordinator := _look_up(name)) is not None:
        shut_down(coordinator)
        wait_until(lambda: _look_up(name) is None, CLOSE_SECONDS, longest_pause=0.05)


def _look_up(name: str) -> Actor[Coordinator] | None:
    try:
        coordinator: Actor[Coordinator] = ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None
    return coordinator


def _unknown(name: str) -> UsageError:
    hint = did_you_mean(name, set(names()) - {name})
    return UsageError(f"No world is named {name!r}.{hint} `raypar status` lists the cluster's worlds.")
