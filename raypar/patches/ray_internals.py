"""Ray's private modules and functions, for the rest of raypar. Importing this checks that they exist."""

from __future__ import annotations

from typing import Any

import ray

from raypar.patches.private_names import require_private_names

require_private_names("ray")

constants = ray._private.ray_constants
services = ray._private.services  # It finds the Ray that runs on this machine.
state = ray._private.state  # What Ray's control store knows of nodes and actors.
global_worker = ray._private.worker.global_worker  # This process's connection to Ray.
set_process_title = ray._raylet.setproctitle
is_pickled_by_reference = ray.cloudpickle.cloudpickle._should_pickle_by_reference
is_registered_by_value = ray.cloudpickle.cloudpickle._is_registered_pickle_by_value


def forget_collective_group(name: str) -> None:
    """Drop a group of Ray collective's. Destroying it looks up a named actor, which takes a trip to Ray's head."""
    from ray.util.collective import collective

    with collective._group_mgr_lock:
        collective._group_mgr._name_group_map.pop(name, None)


def serve_client(required: bool = True) -> Any:
    """The connection to Serve's controller. If none is running and it is not `required`, None."""
    require_private_names("ray serve")
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=required)


def deployment_config(holder: Any) -> Any:
    """The options of a Serve deployment, from that or from a replica's context."""
    require_private_names("ray serve")
    return holder._deployment_config


def is_in_tune_trial() -> bool:
    """Whether `tune.report` has a trial to report to. Tune's public functions only warn where it has none."""
    require_private_names("ray tune")
    from ray.tune.trainable.trainable_fn_utils import _in_tune_session

    return bool(_in_tune_session())
