"""An application's newest weights, kept in Ray's object store for the replicas that have yet to start."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, NamedTuple, TypeVar

import ray
from ray import serve

from raypar.errors import RayparError
from raypar.protocol.refs import Actor, Ref
from raypar.rpc import actors

WATCH_SECONDS = 0.5


class WeightChunk(NamedTuple):
    """One block of one tensor, in the object store."""

    key: str
    box: tuple[tuple[int, int], ...]  # A start and a stop in each dimension of the whole tensor.
    data: Ref[Any]


class WeightRelease(NamedTuple):
    """One version of all the weights."""

    version: str
    model: tuple[str, str | None]  # The name and the revision of the model that these weights replace.
    forms: dict[str, tuple[tuple[int, ...], str]]  # By key: the whole tensor's shape and type.
    chunks: list[WeightChunk]
    number: int = 0  # Later ones have higher numbers.


class AppStore:
    """A detached actor that is named after an application, and ends when that is deleted."""

    namespace: str

    def __init__(self, app: str) -> None:
        threading.Thread(target=_end_with, args=(app, ray.get_runtime_context().current_actor), daemon=True).start()


T = TypeVar("T", bound=AppStore)


class WeightStore(AppStore):
    """Keeps the newest weights of an application that has had an update."""

    namespace = "raypar-weights"

    def __init__(self, app: str) -> None:
        self._newest: WeightRelease | None = None
        self._is_lost = ray.get_runtime_context().was_current_actor_reconstructed
        super().__init__(app)

    def keep(self, data: Any) -> list[Ref[Any]]:
        """Take over a block's bytes. An object lasts only as long as the process that put it, so this one puts it again."""
        return [actors.put(data)]

    def publish(self, release: WeightRelease) -> None:
        self._newest = release._replace(number=time.time_ns())

    def newest(self) -> WeightRelease | None:
        if self._newest is None and self._is_lost:
            raise RayparError(
                "The newest weights were lost with the process that kept them. Call update_weights again."
            )
        return self._newest


def store_of(kind: type[T], app: str) -> Actor[T]:
    """Return an application's store of weights or of adapters, which is started if there is none."""
    factory: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(kind)
    place = {"name": app, "namespace": kind.namespace}
    store: Actor[T] = factory.options(**place, lifetime="detached", get_if_exists=True).remote(app)
    return store


def existing_store(kind: type[T], app: str) -> Actor[T] | None:
    """The same, or None if the application has never been given any."""
    try:
        store: Actor[T] = ray.get_actor(app, kind.namespace)
    except ValueError:
        return None
    return store


def newest_of(app: str, seconds: float) -> WeightRelease | None:
    store = existing_store(WeightStore, app)
    return None if store is None else actors.get(actors.call(store, WeightStore.newest), seconds)


def _end_with(app: str, store: Any) -> None:
    """End the store once its application has been deleted."""
    while True:
        with contextlib.suppress(ray.exceptions.RayError):  # Serve's controller may be restarting.
            status = serve.status().applications.get(app)
            if status is None or status.status == "DELETING":
                return ray.kill(store)  # type: ignore[no-any-return]
        time.sleep(WATCH_SECONDS)
