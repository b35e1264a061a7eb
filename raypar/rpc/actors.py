"""Calling Ray actors by their methods and not by name, so that mypy checks each call and an editor can follow it."""

from __future__ import annotations

import functools
import textwrap
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, overload

import ray

from raypar.patches import ray_internals
from raypar.protocol.refs import Actor, Ref

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")


@overload
def call(
    actor: Actor[A], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]], *args: P.args, **kwargs: P.kwargs
) -> Ref[R]: ...
@overload
def call(actor: Actor[A], method: Callable[Concatenate[A, P], R], *args: P.args, **kwargs: P.kwargs) -> Ref[R]: ...
def call(actor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Start `method`, which is given as an attribute of the actor's class or interface."""
    return _uninterrupted(getattr(actor, method.__name__).remote, *args, **kwargs)


def call_again_and_again(actor: Actor[A], method: Callable[[A], Coroutine[Any, Any, R]]) -> Ref[R]:
    """The same, for a call that Ray is to make again whenever it restarts the actor."""
    return cast(Ref[R], _uninterrupted(getattr(actor, method.__name__).options(max_task_retries=-1).remote))


def call_for_two(
    actor: Actor[A], method: Callable[Concatenate[A, P], tuple[R, Any]], *args: P.args, **kwargs: P.kwargs
) -> tuple[Ref[R], Ref[Any]]:
    """The same, for a method whose two results are to be separate objects."""
    first, second = _uninterrupted(getattr(actor, method.__name__).options(num_returns=2).remote, *args, **kwargs)
    return first, second


def ready(refs: Sequence[Ref[R]], seconds: float, fetch: bool = True) -> list[Ref[R]]:
    """Wait up to `seconds` for all of them, and return those that are ready."""
    done, _ = _uninterrupted(ray.wait, list(refs), num_returns=len(refs), timeout=seconds, fetch_local=fetch)
    return list(done)


def get(ref: Ref[R], seconds: float | None = None) -> R:
    return cast(R, _uninterrupted(ray.get, ref, timeout=seconds))


def put(value: R) -> Ref[R]:
    return cast(Ref[R], _uninterrupted(ray.put, value))


def facts(actor: Any) -> dict[str, Any]:
    """What Ray's control store knows of an actor, such as its "State" and "NumRestarts"."""
    return dict(ray_internals.state.actors(actor._actor_id.hex()))


def is_client() -> bool:
    """Whether this process reaches Ray through Ray Client, and so is on no node of the cluster."""
    return bool(ray.util.client.ray.is_connected())


def ray_reason(from_ray: str) -> str:
    """Why an actor died, from the text of Ray's error."""
    if "low on memory" in from_ray:
        details = textwrap.shorten(from_ray, 600)
        return f"Ray's memory monitor killed it, because its node ran low on memory. {details}"
    if "connection error code" in from_ray:
        return "it was killed, by SIGKILL or the kernel's out-of-memory killer (see dmesg), or it called os._exit."
    # Ray's first lines only identify the actor.
    return " ".join(line for line in from_ray.splitlines()[1:] if not line.startswith("\t")) or from_ray


def _uninterrupted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of Ray's.

    Ctrl-C inside Ray Client's gRPC code can leave a lock held for good, so that code runs in another thread.
    """
    main = threading.main_thread()
    # In exit handlers the main thread counts as ended, and a pool takes no more work.
    if threading.current_thread() is main and is_client() and main.is_alive():
        return _client_threads().submit(function, *args, **kwargs).result()
    return function(*args, **kwargs)


@functools.cache
def _client_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="raypar-client")
