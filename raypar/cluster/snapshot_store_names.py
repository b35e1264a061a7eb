"""Finding a world's snapshot stores by their names in Ray, since they outlive the coordinator that started them."""

from __future__ import annotations

import contextlib
from typing import Any

import ray

NAMESPACE = "raypar-snapshot-stores"


def name_of(identity: str, node: str) -> str:
    return f"{identity}:{node}"


def snapshot_stores_of(identity: str) -> dict[str, Any]:
    """Return a world's stores, by node."""
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    found = {}
    for actor in named:
        world, _, node = actor["name"].partition(":")
        if actor["namespace"] == NAMESPACE and world == identity:
            with contextlib.suppress(ValueError):  # It has died since it was listed.
                found[node] = ray.get_actor(actor["name"], NAMESPACE)
    return found


def end_snapshot_stores(identity: str) -> None:
    for snapshot_store in snapshot_stores_of(identity).values():
        ray.kill(snapshot_store)
