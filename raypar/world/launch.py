"""Starting a world."""

from __future__ import annotations

import dataclasses
import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import ray

from raypar.cluster.embedded import connect, ensure_ray
from raypar.cluster.environment import environment_for
from raypar.errors import UsageError
from raypar.layout.model import Layout, as_layout
from raypar.protocol.options import LaunchOptions
from raypar.rpc.actors import is_client
from raypar.util.sources import Origin, origin_of
from raypar.world import session
from raypar.world.discovery import find, free_name
from raypar.world.display.progress import progress
from raypar.world.reports import OnReport
from raypar.world.world import World


def launch(
    layout: Layout | str,
    *,
    device: str = "auto",
    collectives: str = "torch",
    channel: str = "auto",
    collective_timeout: float = 600,
    recover: bool = True,
    name: str | None = None,
    cpus_per_rank: float | None = None,
    gpus_per_rank: float | None = None,
    ranks_per_gpu: int = 1,
    resources: Mapping[str, float] | None = None,
    accelerator_type: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    placement_group: Any = None,
    start_timeout: float = 300,
    seed: int | None = None,
    detached: bool = False,
    replace: bool = False,
    env: Mapping[str, str] | None = None,
    on_death: str = "raise",
    spares: int = 0,
    min_dp: int = 1,
    on_report: OnReport | None = None,
) -> World:
    """Start one Ray actor per rank of `layout`, and return their world once all have joined.

    It uses the Ray that is running, or `RAY_ADDRESS`. With none, it starts an embedded one on loopback.

    Args:
        layout: A `Layout`, or its string.
        device: "cuda" (one GPU per rank, NCCL), "cpu" (Gloo), or "auto": CUDA if the cluster has GPUs.
        collectives: What carries the groups' traffic: "torch", or "ray" for Ray collective (CuPy's NCCL on GPUs).
        channel: What carries calls: "auto" uses direct sockets where it can, and "ray" only Ray's actor calls.
        collective_timeout: Seconds that ranks wait for one another before `RankTimeout`.
        recover: Keep the world through a failed call. With False, the groups are torch's own.
        name: The world's name in the cluster. By default one is made up.
        cpus_per_rank: CPUs reserved for each rank, and its number of threads.
        gpus_per_rank: The part of a GPU reserved for each rank.
        ranks_per_gpu: Put up to this many ranks on each GPU, to try a layout. They take turns, so it is slow.
        resources: Custom Ray resources for each rank.
        accelerator_type: Ray's name for the kind of GPU to use.
        runtime_env: A Ray runtime environment for the ranks.
        placement_group: Put the ranks in this group instead of reserving one. In a Tune trial or a Serve
            replica, its own group is the default.
        start_timeout: Seconds to wait for an autoscaler's nodes, and again for the ranks to start.
        seed: Seeds `random`, numpy and torch alike on every rank, and `current().generator`.
        detached: Let the world outlive this process.
        replace: First end the world that has this `name`, if there is one, so that a cell can be run again.
        env: Environment variables for the ranks. This process's own for torch, NCCL, CUDA, Hugging Face and object
            stores go anyway.
        on_death: When a rank dies, "raise" until `restart()`; "replace" it; or "shrink" dp if it cannot be replaced.
        spares: Processes that stand by to replace a rank. Each reserves what a rank does.
        min_dp: How far dp may drop with "shrink".
        on_report: Called with each of the ranks' `raypar.report`s as it comes. By default they go to the Tune trial, if any.
    """
    given = dict(locals())
    layout = given["layout"] = as_layout(layout)
    options = options_for(**given)
    with progress(f"Launching {layout}") as tell:
        if tell:
            tell("starting")
        ensure_ray()
        if replace:
            free_name(options.name)
        context = ray.get_runtime_context()
        if placement_group is None and not is_client() and context.should_capture_child_tasks_in_placement_group:
            options = dataclasses.replace(options, placement_group=ray.util.get_current_placement_group())
        started = session.start(options, tell)
        started.transactions.reports.on_report = on_report
        return World(started, started.shape.layout)


def options_for(layout: Layout, **given: Any) -> LaunchOptions:
    """Check a launch's options, and fill in the rest. Needs no cluster."""
    values = {**(launch.__kwdefaults__ or {}), **given}
    if not callable(on_report := values.pop("on_report")) and on_report is not None:
        raise UsageError(f"on_report must be a function of one report, not {on_report!r}.")
    identity = uuid.uuid4().hex
    if values.pop("replace") and values["name"] is None:
        raise UsageError("replace=True needs the name of the world to replace: pass name= too.")
    values["name"] = f"world-{identity[:6]}" if values["name"] is None else values["name"]
    values["resources"] = dict(values["resources"] or {})
    values["env"] = environment_for(values["env"], values["runtime_env"], shares_files=not is_client())
    values["argv"] = tuple(sys.argv[:1] if origin_of(sys.argv[0] if sys.argv else "") is Origin.RAY else sys.argv)
    return LaunchOptions(layout=layout._plain(), identity=identity, sys_path=_own_paths(), cwd=os.getcwd(), **values)


def attach(name: str) -> World:
    """Return a running world of this cluster by its name. Its calls and its owner's are kept in one order."""
    if not ray.is_initialized():
        connect()
    coordinator, summary = find(name)
    joined = session.join(summary.options, coordinator, summary.ranks)
    joined.learn(summary)  # Another process may have restarted it since this one joined.
    return World(joined, joined.shape.layout)


def _own_paths() -> tuple[str, ...]:
    """The folders that this program has added to its import path. The ranks have their own installed packages."""
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep + "lib", os.path.dirname(ray.__file__))
    paths = (os.path.abspath(path) for path in sys.path)
    return tuple(path for path in paths if not path.startswith(installed) or "python" not in path)
