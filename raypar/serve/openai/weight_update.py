"""Sending new weights and adapters to every Serve replica of the OpenAI application, later ones too."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ray import serve

from raypar.errors import RankDied, UsageError, WorldClosed
from raypar.ipc.polling import wait_until
from raypar.rpc import actors
from raypar.serve.host import world_prefix
from raypar.serve.openai.adapter_store import STORE_SECONDS, AdapterStore
from raypar.serve.openai.model_worker import WORKER
from raypar.serve.openai.weight_store import WeightRelease, WeightStore, newest_of, store_of
from raypar.serve.openai.weight_transfer import UpdatedWeights, offer, require_fit_of
from raypar.world.discovery import names
from raypar.world.handle import Handle
from raypar.world.launch import attach
from raypar.world.world import World, world_of

DEPLOYMENT = "Model"
WEIGHTS = "weights"  # The name that a replica's `UpdatedWeights` is published under.


def update_weights(trainer: Handle, version: str, *, app: str | None = None, attribute: str = "model") -> None:
    """Give each replica of the ready-made application a trainer's weights, between two of its steps.

    The replicas take them one after another, each whole or not at all, and no request is dropped. One that starts later
    takes them before its first request.

    Args:
        trainer: An object in a world on the same cluster, under any layout.
        version: Responses from these weights have it as their `system_fingerprint`.
        app: The application's name in Serve. By default that of `raypar serve`, or else the only such application.
        attribute: The trainer's attribute that has the model. A LoRA adapter is added in on the way.
    """
    if not isinstance(trainer, Handle) or not isinstance(version, str):
        raise UsageError('update_weights takes a handle from world.spawn and a version\'s name, such as "step-100".')
    app, first = _running(app)
    store = store_of(WeightStore, app)
    by_rank = world_of(trainer).run(offer, trainer, attribute, store)
    forms, chunks = by_rank[0][0], [chunk for _, own in by_rank for chunk in own]
    model = first.run(require_fit_of, _worker_of(first), forms)[0]
    actors.get(actors.call(store, WeightStore.publish, WeightRelease(version, model, forms, chunks)))
    for name in _replicas_of(app):  # One that is not among these yet will find the release as it starts.
        try:
            load_newest(attach(name), app)
        except (UsageError, WorldClosed, RankDied):
            if name in _replicas_of(app):  # Else Serve has just ended it.
                raise


def load_adapter(
    name: str, source: str | os.PathLike[str] | Handle, *, app: str | None = None, attribute: str = "model"
) -> None:
    """Give the ready-made application a LoRA adapter, or replace the one of that name. Clients ask for it as their `model`.

    All replicas use it for the requests that come after this, also a replica that starts later.

    Args:
        source: A folder in PEFT's format, on this machine; or a trainer in any world on the same cluster.
        app: As for `update_weights`.
        attribute: The trainer's attribute that has the model.
    """
    from raypar.llm.adapter_sources import read_adapter

    if not isinstance(name, str) or not name:
        raise UsageError(f"An adapter's name is a text, not {name!r}.")
    app, first = _running(app)
    adapter = read_adapter(source, attribute)
    _worker_of(first).require_adapter_fit(name, adapter.shapes)
    actors.get(actors.call(store_of(AdapterStore, app), AdapterStore.put, name, adapter), STORE_SECONDS)


def drop_adapter(name: str, *, app: str | None = None) -> None:
    """Take an adapter from the ready-made application, if it has one of that name. Running requests go on with it."""
    actors.get(actors.call(store_of(AdapterStore, _running(app)[0]), AdapterStore.put, name, None), STORE_SECONDS)


def load_newest(replica: World, app: str) -> None:
    """Give a Serve replica's world the application's newest weights, if there has been an update."""
    if (release := newest_of(app, replica._session.options.start_timeout)) is not None:
        if (weights := _published(replica, WEIGHTS)) is None:
            replica.publish(WEIGHTS, weights := replica.spawn(UpdatedWeights, _worker_of(replica)))
        weights.receive(release)


def _running(app: str | None) -> tuple[str, World]:
    """Return an application's name, and the world of one of its replicas."""
    app = app or _only_application()
    if not (replicas := _replicas_of(app)):
        raise UsageError(f"No replica of an application named {app!r} is running. `serve status` lists the names.")
    return app, attach(replicas[0])


def _only_application() -> str:
    found = [name for name in serve.status().applications if _replicas_of(name)]
    if len(found) > 1 and "raypar" not in found:
        raise UsageError(f"The applications {', '.join(found)} are all running. Say which gets the weights, with app=.")
    return str(found[0]) if len(found) == 1 else "raypar"


def _replicas_of(app: str) -> list[str]:
    return [name for name in names() if name.startswith(world_prefix(app, DEPLOYMENT))]


def _worker_of(replica: World) -> Any:
    seconds = replica._session.options.start_timeout
    wait_until(lambda: _published(replica, WORKER) is not None, seconds, longest_pause=0.5)  # It may still be loading.
    return replica.get(WORKER)


def _published(replica: World, name: str) -> Handle | None:
    with contextlib.suppress(UsageError):
        return replica.get(name)
    return None
