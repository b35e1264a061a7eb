"""Making a Serve deployment whose placement group holds a whole world."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import ray
from ray import serve

from raypar.cluster import placement
from raypar.errors import UsageError
from raypar.layout.model import Layout, as_layout
from raypar.patches import ray_internals
from raypar.rank.marks import stateful_of
from raypar.serve.host import Blueprint
from raypar.serve.replica import Replica, replica_for
from raypar.world.launch import options_for

WORLD_OPTIONS = (
    "device",
    "collectives",
    "channel",
    "collective_timeout",
    "cpus_per_rank",
    "gpus_per_rank",
    "ranks_per_gpu",
    "resources",
    "accelerator_type",
    "start_timeout",
    "seed",
    "env",
    "on_death",
    "spares",
    "min_dp",
)
# Serve's defaults would starve batches, queue without limit, take half a minute to replace a replica, and cut off the
# streams of one that it scales down after 20 s.
DEFAULTS = MappingProxyType(
    {
        "max_ongoing_requests": 64,
        "max_queued_requests": 256,
        "health_check_period_s": 1.0,
        "graceful_shutdown_timeout_s": 3600.0,
    }
)


def deployment(layout: Layout | str, **options: Any) -> Callable[[type], serve.Deployment]:
    """Turn a class that lives on every rank into a Serve deployment. Each replica is one world of `layout`.

    Takes the options of `serve.deployment`, and these of `launch`: `device`, `collectives`, `channel`,
    `collective_timeout`, `cpus_per_rank`, `gpus_per_rank`, `ranks_per_gpu`, `resources`, `accelerator_type`,
    `start_timeout`, `seed`, `env`, `on_death`, `spares`, `min_dp`. For a stateful class, `on_death` is "replace" by default.
    """
    if inspect.isclass(layout):
        raise UsageError('deployment needs a layout: write @raypar.serve.deployment("tp=2").')
    blueprint_for(layout, {"on_death": "replace", **options})

    def decorate(kind: type) -> serve.Deployment:
        if not inspect.isclass(kind) or hasattr(kind, "_set_asgi_app"):
            raise UsageError(
                "raypar.serve.deployment takes a plain class, to build on every rank. "
                "Put an ingress in a deployment of its own, and give it this one's handle."
            )
        blueprint, rest = blueprint_for(layout, {"on_death": "replace" if stateful_of(kind) else "raise", **options})
        if blueprint.options["on_death"] != "raise" and not stateful_of(kind):
            raise UsageError(f"With on_death, {kind.__name__} must outlive its ranks. Mark it with @raypar.stateful().")
        return deploy(replica_for(kind, blueprint), rest)

    return decorate


def blueprint_for(layout: Layout | str, options: Mapping[str, Any]) -> tuple[Blueprint, dict[str, Any]]:
    """Split options into the world's and Serve's. The world's are checked now, so that no replica fails on them."""
    blueprint = Blueprint(as_layout(layout), {name: options[name] for name in WORLD_OPTIONS if name in options})
    options_for(blueprint.layout, **blueprint.options)
    return blueprint, {name: value for name, value in options.items() if name not in WORLD_OPTIONS}


def deploy(replica: type[Replica], options: Mapping[str, Any]) -> serve.Deployment:
    return _WorldDeployment.options(serve.deployment(replica), **{**DEFAULTS, "ray_actor_options": {}, **options})


class _WorldDeployment(serve.Deployment):  # type: ignore[misc]
    """Works out its bundles anew with every change of options. Serve makes the last, once it has a cluster to ask."""

    def options(self, **changes: Any) -> serve.Deployment:
        if "placement_group_bundles" in changes:
            raise UsageError("raypar makes the bundles from the layout. Use cpus_per_rank, gpus_per_rank or resources.")
        own = {"num_cpus": 0, **changes.pop("ray_actor_options", self.ray_actor_options)}
        blueprint = self.func_or_class._blueprint
        bundles = [{"CPU": 1.0}]
        strategy = "PACK"
        if ray.is_initialized() and "_init_args" in changes:
            bundles, strategy = placement.bundles_for(options_for(blueprint.layout, **blueprint.options))
        needs = {
            "CPU": own["num_cpus"],
            "GPU": own.get("num_gpus"),
            "memory": own.get("memory"),
            **own.get("resources", {}),
        }
        bundles[0] |= {name: bundles[0].get(name, 0) + amount for name, amount in needs.items() if amount}
        chosen = "placement_group_strategy" in ray_internals.deployment_config(self).user_configured_option_names
        changed = serve.Deployment.options(self, ray_actor_options=own, placement_group_bundles=bundles, **changes)
        if not chosen and "placement_group_strategy" not in changes:
            changed = serve.Deployment.options(changed, placement_group_strategy=strategy, _internal=True)
        changed.__class__ = _WorldDeployment
        return changed
