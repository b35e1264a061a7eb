"""What `raypar doctor` asks each node, and what it makes of the answers."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

VERSIONS = ("python", "ray", "torch", "cuda", "nccl", "cupy", "raypar")
SLOW = 3.0  # Times the median.
SMALL_SHM = 1 << 30


class DoctorFinding(NamedTuple):
    """Something that is wrong with the cluster, and what to do about it."""

    level: str  # "error" or "warning"
    what: str
    remedy: str


def node_facts() -> dict[str, Any]:
    """Return this node's versions, devices and shared memory."""
    import os

    import ray
    import torch

    from raypar.comm.cuda.cupy_check import cupy_problem
    from raypar.rank.setup import interface_of

    installed = {
        (distribution.name or "").lower(): distribution.version for distribution in importlib.metadata.distributions()
    }
    cupy = [f"{name} {version}" for name, version in installed.items() if name.partition("-cuda")[0] == "cupy"]
    has_nccl = torch.distributed.is_nccl_available()
    address = ray.util.get_node_ip_address()
    return {
        "python": platform.python_version(),
        "ray": ray.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "cupy": ", ".join(cupy) or None,
        "raypar": installed.get("raypar"),
        "cupy_problem": cupy_problem(installed, torch.version.cuda),
        "devices": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "shm_bytes": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
        "interface": os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(address),
        "nccl_interface": os.environ.get("NCCL_SOCKET_IFNAME"),
    }


def about_nodes(nodes: Sequence[Mapping[str, Any]], collectives: str) -> Iterator[DoctorFinding]:
    """Name the nodes whose software differs from the others', or lacks something."""
    answered = [node for node in nodes if "error" not in node]
    for name in VERSIONS:
        holders = defaultdict(list)
        for node in answered:
            if node["gpus"] or name not in ("cuda", "nccl", "cupy"):
                holders[str(node[name]).partition("+")[0]].append(node["node"])
        if len(holders) > 1:
            told = "; ".join(f"{version} on {', '.join(where[:4])}" for version, where in holders.items())
            level = "error" if name in ("python", "ray", "torch", "nccl") else "warning"
            yield DoctorFinding(
                level, f"The nodes differ in {name}: {told}.", "Use one image or environment on every node."
            )
    for node in nodes:
        where = f"Node {node['node']}"
        if "error" in node:
            yield DoctorFinding(
                "error",
                f"{where} could not be examined: {node['error']}",
                "Install torch and raypar there, and see its Ray logs.",
            )
            continue
        if node["gpus"] and not node["nccl"]:
            yield DoctorFinding(
                "error", f"{where} has GPUs, but its torch has no NCCL.", "Install a CUDA build of torch."
            )
        elif node["gpus"] > len(node["devices"]):
            what = f"{where} offers Ray {node['gpus']:g} GPUs, but CUDA finds {len(node['devices'])}."
            yield DoctorFinding("error", what, "Check nvidia-smi, the driver's version, and --num-gpus.")
        elif node["gpus"] and node["cupy_problem"] and (collectives == "ray" or node["cupy"]):
            problem, _, remedy = node["cupy_problem"].partition(". ")
            yield DoctorFinding("error" if collectives == "ray" else "warning", f"{where}: {problem}.", remedy)
        if node["shm_bytes"] is not None and node["shm_bytes"] < SMALL_SHM:
            what = (
                f"{where} has only {node['shm_bytes'] >> 20} MiB of /dev/shm, which NCCL and Ray's object store need."
            )
            yield DoctorFinding(
                "warning", what, "Pass --shm-size to Docker, or mount a Memory emptyDir there in Kubernetes."
            )
        if not node["interface"]:
            what = f"{where} has no interface with its Ray address."
            yield DoctorFinding(
                "warning", what, "Start Ray with --node-ip-address set to an address of the node itself."
            )


def about_speeds(speeds: Sequence[Mapping[str, float]], nodes: Sequence[str]) -> Iterator[DoctorFinding]:
    """Name the ranks and links that are far slower than the others of their kind."""
    usual = statistics.median_low(speed["compute"] for speed in speeds)
    for rank, measured in enumerate(speeds):
        if measured["compute"] > SLOW * usual:
            ratio = measured["compute"] / usual
            what = f"Rank {rank} (node {nodes[rank]}) computes {ratio:.1f} times as slowly as the others."
            yield DoctorFinding("warning", what, "Look for other processes on its device, and for thermal throttling.")
    for crosses in (False, True):
        links = {
            r: speed["link"]
            for r, speed in enumerate(speeds)
            if "link" in speed and (nodes[r] != nodes[r + 1]) == crosses
        }
        for rank, seconds in links.items():
            if seconds > SLOW * statistics.median_low(links.values()):
                what = f"The link from rank {rank} (node {nodes[rank]}) to rank {rank + 1} (node {nodes[rank + 1]}) is slow."
                yield DoctorFinding(
                    "warning", what, "Check the cable or switch, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
                )
