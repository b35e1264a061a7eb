"""Joining two worlds in one group."""

from __future__ import annotations

import dataclasses
import os
import secrets
import socket
from typing import Any

from raypar.errors import UsageError
from raypar.rank.state import current
from raypar.world.world import World


def connect(a: World, b: World, name: str) -> None:
    """Join two worlds in one durable group, which their ranks get as `current().link(name)`.

    In it `a`'s ranks come first, and then `b`'s. It uses NCCL if both worlds are on GPUs.
    """
    options = a._session.options, b._session.options
    if options[0].identity == options[1].identity:
        raise UsageError("These are two views of the same processes, which share their groups already.")
    if not all(option.recover for option in options):
        raise UsageError("A link is a durable group, so both worlds need recover=True.")
    backend = "nccl" if all(world.run(_backend)[0] == "nccl" for world in (a, b)) else "gloo"
    carrier = "ray" if all(option.collectives == "ray" for option in options) else "torch"
    size = a.layout.world_size + b.layout.world_size
    secret = secrets.token_bytes(16)
    healing = [world._session.client for world in (a, b) if world._session.options.heals]
    store = healing[0].link_store() if healing else a.run(_store_address)[0]
    for world, first in ((a, 0), (b, a.layout.world_size)):
        session = world._session
        whole = World(session, session.shape.layout)  # `world` may be a view.
        job = whole._call(_join, (name, store, secret, first, size, backend, carrier), {}).waited_for()
        session.dispatcher.run(job)
        if session.options.heals:
            session.client.remember_link(name, job.tasks.under(session.shape))


def _backend() -> str:
    return current().process.groups.backend


def _store_address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _join(
    name: str, address: tuple[str, int], secret: bytes, first: int, size: int, backend: str, carrier: str
) -> None:
    """On a rank: become member `first + rank` of the link's group."""
    import torch.distributed as dist

    from raypar.comm.records import digest
    from raypar.comm.store import open_store

    socket.create_connection(address, timeout=10).close()  # If it is gone, torch would go on trying.
    groups: Any = current().process.groups
    store = dist.PrefixStore(f"raypar/link/{digest(secret.hex()):x}", open_store(*address, None, timeout=10))
    site = dataclasses.replace(groups.fabric.site, rank=first + current().rank, secret=secret, store=store, known={})
    groups.add_link(name, site, size, backend, carrier)
