"""Sending a training world's weights to the replicas of the ready-made application."""

from __future__ import annotations

import concurrent.futures
import contextlib
from typing import Any

from raypar.errors import UsageError
from raypar.ipc.waiting import wait_until
from raypar.rank.marks import readonly
from raypar.serve.host import world_prefix
from raypar.serve.worker import WORKER, Weights
from raypar.world.connect import connect
from raypar.world.discovery import names
from raypar.world.handle import Handle
from raypar.world.launch import attach
from raypar.world.world import World

DEPLOYMENT = "Model"
WEIGHTS = "weights"  # The name that a replica's `Weights` is published under.
LINK = "raypar.weights"


def update_weights(trainer: Handle, version: str, *, app: str = "raypar", attribute: str = "model") -> None:
    """Give each replica of the ready-made application a trainer's weights, between two of its steps.

    The replicas take them one after another, each whole or not at all, and no request is dropped.

    Args:
        trainer: An object in a world on the same cluster, under any layout.
        version: Responses from these weights have it as their `system_fingerprint`.
        app: The application's name in Serve. The default is that of `raypar serve`.
        attribute: The trainer's attribute that has the model. A LoRA adapter is added in on the way.
    """
    if not isinstance(trainer, Handle) or not isinstance(version, str):
        raise UsageError('update_weights takes a handle from world.spawn and a version\'s name, such as "step-100".')
    replicas = [each for each in names() if each.startswith(world_prefix(app, DEPLOYMENT))]
    if not replicas:
        raise UsageError(f"No replica of an application named {app!r} is running. `serve status` lists the names.")
    session = trainer._raypar_object.session
    source = World(session, session.shape.layout)
    for name in replicas:
        weights = _weights_of(replica := attach(name))
        connect(source, replica, LINK)
        calls = [source.submit(_send, trainer, attribute), weights.receive.submit(LINK, version)]
        try:
            for each in concurrent.futures.as_completed(calls):
                each.result()
        finally:
            for each in calls:  # The other side may be waiting for one that has failed before it used the link.
                each.cancel()


def _weights_of(replica: World) -> Handle:
    def published(name: str) -> Handle | None:
        with contextlib.suppress(UsageError):
            return replica.get(name)
        return None

    if (weights := published(WEIGHTS)) is None:
        seconds = replica._session.options.start_timeout
        wait_until(lambda: published(WORKER) is not None, seconds, longest_pause=0.5)  # It may still be loading.
        replica.publish(WEIGHTS, weights := replica.spawn(Weights, replica.get(WORKER)))
    return weights


@readonly
def _send(trainer: Any, attribute: str) -> None:
    from raypar import nn
    from raypar.nn.core.inventory import unwrapped
    from raypar.nn.models.lora import is_peft

    model = getattr(trainer, attribute)
    nn.reshard(model, None, link=LINK, merge=is_peft(unwrapped(model)))
