"""`raypar doctor`: checking a cluster before an expensive job."""

from __future__ import annotations

import json
import math
import warnings
from typing import Annotated, Any

import typer
from rich.table import Table

from raypar.cli import findings
from raypar.cli.common import console, plain_errors, read_layout
from raypar.cli.findings import DoctorFinding
from raypar.errors import PlacementError, RayparError, UsageError
from raypar.layout.grid import Coords
from raypar.layout.model import Layout
from raypar.util.messages import headline


def doctor(
    layout: Annotated[
        str | None, typer.Option("--layout", "-l", help="By default, every free GPU, or every node.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    collectives: Annotated[str, typer.Option(help="torch or ray.")] = "torch",
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for a node or a rank.")] = 60,
    recovery: Annotated[
        bool, typer.Option("--recovery", help="Also fail a call, and check that it is survived.")
    ] = False,
    ranks_per_gpu: Annotated[int, typer.Option(help="Let this many ranks share each GPU.")] = 1,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Check every node's software, then run a checked collective on each axis. Exits with 1 on an error."""
    from raypar.cluster.embedded import ensure_ray

    with plain_errors():
        chosen = read_layout(layout) if layout else None
        ensure_ray()
        nodes = _examine_nodes(timeout)
        found = list(findings.about_nodes(nodes, collectives))
        options = {"device": device, "collectives": collectives, "ranks_per_gpu": ranks_per_gpu}
        axes, recovered = _exercise(
            chosen, found, recovery, **options, collective_timeout=timeout, start_timeout=timeout
        )
    if as_json:
        report = {"nodes": nodes, "axes": axes, "findings": [finding._asdict() for finding in found]}
        print(json.dumps(report | {"recovery_seconds": recovered} if recovery else report))
    else:
        _show(nodes, axes, recovered, found)
    raise typer.Exit(any(finding.level == "error" for finding in found))


def _examine_nodes(timeout: float) -> list[dict[str, Any]]:
    """Ask every node for its facts. One that does not answer gets an `error`."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from raypar.cluster.placement import survey

    # The task reserves no GPU, but has to see them all.
    unmasked = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=unmasked)(findings.node_facts)
    asked = [
        (node, task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False)).remote())
        for node in survey().values()
    ]
    ray.wait([ref for _, ref in asked], num_returns=len(asked), timeout=timeout)
    nodes = []
    for node, ref in asked:
        try:
            facts = ray.get(ref, timeout=0.1)
        except ray.exceptions.GetTimeoutError:
            facts = {"error": f"it did not answer within {timeout:g} s."}
        except ray.exceptions.RayError as error:
            facts = {"error": str(error).strip().splitlines()[-1]}
        nodes.append(
            {
                "node": _name(node.address, node.id),
                "cpus": node.total.get("CPU", 0),
                "gpus": node.total.get("GPU", 0),
                **facts,
            }
        )
    return nodes


def _exercise(
    layout: Layout | None, found: list[DoctorFinding], recovery: bool, **options: Any
) -> tuple[list[dict[str, Any]], float | None]:
    """Launch a world, and run checked collectives. Returns each axis's figures, and the seconds that a recovery took."""
    from ray.util.placement_group import placement_group

    from raypar.cli import measures
    from raypar.cli.recovery import check_recovery
    from raypar.cluster.placement import survey
    from raypar.world.launch import launch

    if layout is None:
        nodes = survey().values()
        gpus = [int(node.free["GPU"]) for node in nodes if node.free.get("GPU", 0) >= 1 and options["device"] != "cpu"]
        count = sum(node.free.get("CPU", 0) >= 1 for node in nodes)
        if gpus:
            if recovery and sum(gpus) == 1:  # One rank alone would make no communicator.
                options["ranks_per_gpu"] = max(2, options["ranks_per_gpu"])
            gpus = [count * options["ranks_per_gpu"] for count in gpus]
            layout = Layout.fit(sum(gpus), tp=math.gcd(*gpus))
        elif count > 1:
            layout = Layout(dp=count)
            options["placement_group"] = placement_group([{"CPU": 1}] * count, "STRICT_SPREAD")
        else:
            layout = Layout(dp=2)
            options["cpus_per_rank"] = 0.5
    axes: list[dict[str, Any]] = []
    recovered = None
    try:
        with warnings.catch_warnings(record=True) as told, launch(layout, **options) as world:
            for axis in Coords._fields:
                if layout._size(axis) > 1 and (layout.ep > 1 or not axis.startswith("e")):
                    small, large = (world.run(measures.all_reduce, axis, *how) for how in ((4, 20), (16 << 20, 3)))
                    wrong = [
                        rank
                        for rank, both in enumerate(zip(small, large, strict=True))
                        if not all(r["correct"] for r in both)
                    ]
                    latency = max(figures["seconds"] for figures in small)
                    bandwidth = min(figures["bandwidth"] for figures in large)
                    axes.append(
                        {
                            "axis": axis,
                            "size": layout._size(axis),
                            "correct": not wrong,
                            "latency": latency,
                            "bandwidth": bandwidth,
                        }
                    )
                    if wrong:
                        found.append(
                            DoctorFinding(
                                "error",
                                f"Ranks {wrong} got a wrong sum on {axis}.",
                                "Take their nodes out, and test their hardware.",
                            )
                        )
            found += findings.about_speeds(
                world.run(measures.own_speed), [_name(r.node, r.node_id) for r in world.ranks]
            )
            if recovery:
                recovered, problems = check_recovery(world)
                found += problems
        found += [
            DoctorFinding("warning", str(message.message), "See docs/clusters.md.")
            for message in told
            if "raypar" in message.category.__module__
        ]
    except UsageError:
        raise
    except PlacementError as error:
        what, _, remedy = str(error).rpartition("\n")
        found.append(DoctorFinding("error", what or remedy, remedy))
    except RayparError as error:
        remedy = "Fix that rank's node. If it cannot be reached, open all TCP ports between the nodes' Ray addresses."
        found.append(DoctorFinding("error", headline(error), remedy))
    return axes, recovered


def _name(address: str, node_id: str) -> str:
    return f"{address}/{node_id[:6]}"


def _show(
    nodes: list[dict[str, Any]], axes: list[dict[str, Any]], recovered: float | None, found: list[DoctorFinding]
) -> None:
    out = console()
    for node in nodes:
        out.print(f"node {node['node']}: {node['cpus']:g} CPUs, {node['gpus']:g} GPUs", style="bold")
        if "error" not in node:
            out.print("  " + ", ".join(f"{name} {node[name] or 'none'}" for name in findings.VERSIONS))
            devices = ", ".join(sorted(set(node["devices"]))) or "CPU"
            shm = (node["shm_bytes"] or 0) / 2**30
            interfaces = f"{node['interface']}, for NCCL {node['nccl_interface'] or 'its own choice'}"
            out.print(f"  devices: {devices}; /dev/shm: {shm:.1f} GiB; interface: {interfaces}")
    table = Table("axis", "ranks", "sum", "latency", "bandwidth", box=None)
    for axis in axes:
        figures = f"{axis['latency'] * 1e6:,.0f} µs", f"{axis['bandwidth'] / 1e9:.2f} GB/s"
        table.add_row(axis["axis"], str(axis["size"]), "right" if axis["correct"] else "WRONG", *figures)
    if axes:
        out.print(table)
    if recovered is not None:
        out.print(f"A failed step kept the weights, and the next step ended {recovered:.1f} s after it began.")
    for finding in found:
        out.print(
            f"{finding.level}: {finding.what}\n  {finding.remedy}",
            style="red" if finding.level == "error" else "yellow",
        )
    if not found:
        out.print("No problems found.", style="green")
