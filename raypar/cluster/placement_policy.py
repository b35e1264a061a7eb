"""Decisions about placement, as pure functions: which device, which bundles, which rank where, which variables."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raypar.errors import PlacementError
from raypar.layout.geometry import Geometry
from raypar.layout.grid import Coords
from raypar.protocol.options import LaunchOptions
from raypar.protocol.startup import Assignment, Location, Setting

SHARED_CPU = 0.001  # On an embedded Ray ranks may outnumber cores, but a bundle cannot be empty.
MOST_GPU_THREADS = 8


class ClusterNode(NamedTuple):
    """One node's resources."""

    id: str
    address: str
    total: Mapping[str, float]
    free: Mapping[str, float]
    embedded: bool = False


class BundlePlan(NamedTuple):
    """How many ranks go into each bundle, and Ray's strategy for placing those."""

    per_bundle: int
    strategy: str


def choose_device(options: LaunchOptions, has_gpus: bool) -> str:
    """Settle `device="auto"`."""
    if options.device != "auto":
        return options.device
    wanted = options.gpus_per_rank if options.gpus_per_rank is not None else has_gpus or options.accelerator_type
    return "cuda" if wanted else "cpu"


def rank_demand(options: LaunchOptions, device: str, embedded: bool) -> dict[str, float]:
    """What one rank reserves."""
    cpus = options.cpus_per_rank or (SHARED_CPU if embedded else 1)
    gpus = options.gpus_per_rank or (gpu_share(options.ranks_per_gpu) if device == "cuda" else 0)
    return rank_resources(cpus, gpus, options.resources, options.accelerator_type)


def gpu_share(ranks_per_gpu: int) -> float:
    """The part of a GPU that each of so many ranks reserves."""
    return 1 if ranks_per_gpu == 1 else 10_000 // ranks_per_gpu / 10_000  # Ray counts in ten-thousandths.


def rank_resources(cpus: float, gpus: float, others: Mapping[str, float], accelerator: str | None) -> dict[str, float]:
    amounts = {"CPU": cpus, "GPU": gpus, **others, f"accelerator_type:{accelerator}": 0.001 if accelerator else 0}
    return {name: amount for name, amount in amounts.items() if amount}


def capacity(resources: Mapping[str, float], demand: Mapping[str, float], ranks_per_gpu: int = 1) -> int:
    """How many ranks fit."""
    counts = [math.floor(resources.get(name, 0) / amount + 1e-6) for name, amount in demand.items()]
    return min([*counts, math.ceil(resources.get("GPU", 0)) * ranks_per_gpu] if "GPU" in demand else counts)


def plan_bundles(layout: Geometry, capacities: Sequence[int], ranks_per_gpu: int = 1) -> BundlePlan | None:
    """Choose bundles that hold whole tp groups, if the nodes allow it. None if the ranks do not fit at all."""
    size = layout.world_size
    block = bundle_block(layout, ranks_per_gpu)
    if max(capacities, default=0) >= size:
        return BundlePlan(1, "STRICT_PACK")
    if sum(capacity // block * block for capacity in capacities) >= size:
        return BundlePlan(block, "PACK")
    return BundlePlan(1, "PACK") if sum(capacities) >= size else None


def bundle_block(layout: Geometry, ranks_per_gpu: int) -> int:
    """How many ranks to keep in one bundle. Ray takes no bundle of a GPU and a half, so those that share go singly."""
    return layout._dense().span("tp") if ranks_per_gpu == 1 else 1


def fill_bundles(layout: Geometry, room: Mapping[str, Sequence[int]]) -> list[int] | None:
    """Pick a bundle of a given placement group for each rank. `room` lists, by node, a bundle per rank that fits."""
    size = layout.world_size
    block = layout._dense().span("tp")
    nodes = sorted(room.values(), key=len, reverse=True)
    whole = [index for slots in nodes for index in slots[: len(slots) // block * block]]
    spare = [index for slots in nodes for index in slots[len(slots) // block * block :]]
    return (whole + spare)[:size] if len(whole) + len(spare) >= size else None


def number_ranks(layout: Geometry, locations: Sequence[Location]) -> list[int]:
    """Put the placed actors in order by node and then GPU. Returns their indices."""
    block = layout._dense().span("tp")
    # Nodes that hold whole tp groups go first, so that an odd one shifts no other node's groups.
    ordered = sorted(_by_node(locations).items(), key=lambda item: (len(item[1]) % block > 0, -len(item[1]), item[0]))
    return [
        index
        for _, indices in ordered
        for index in sorted(indices, key=lambda index: [(len(gpu), gpu) for gpu in locations[index].gpu_ids])
    ]


def assign(
    options: LaunchOptions, device: str, locations: Sequence[Location], nodes: Mapping[str, ClusterNode]
) -> list[Assignment]:
    """Work out what to tell each rank: its neighbours, GPUs, threads and groups.

    `locations` are in rank order. After a replacement, the ranks of a node need not be next to each other.
    """
    dense = options.layout._dense()
    expert = options.layout._expert()
    assignments = []
    for node_rank, (node_id, ranks) in enumerate(_by_node(locations).items()):
        gpus = tuple(gpu for rank in ranks for gpu in locations[rank].gpu_ids)
        if device == "cuda" and len(set(gpus)) < len(gpus) and options.ranks_per_gpu == 1:
            raise PlacementError(
                f"Two ranks were placed on one GPU of node {locations[ranks[0]].address}, and NCCL refuses that. "
                "To share GPUs between worlds, give each a placement_group with one whole GPU in every bundle. "
                "To put several of this world's ranks on a GPU, pass ranks_per_gpu."
            )
        threads = _threads(options, device, nodes.get(node_id), len(ranks))
        neighbours = tuple(ranks)
        for rank in ranks:
            grids = ((axis, expert if axis.startswith("e") else dense) for axis in Coords._fields)
            partition = {axis: grid.line(rank, axis) for axis, grid in grids}
            assignments.append(Assignment(rank, neighbours, node_rank, gpus, threads, partition))
    return sorted(assignments, key=lambda assignment: assignment.rank)


def split_tp_group(assignments: Sequence[Assignment]) -> Sequence[int] | None:
    """The first tp group that crosses nodes, if any does."""
    groups = (assignment.partition["tp"] for assignment in assignments)
    return next((g for g in groups if len({assignments[rank].node_rank for rank in g}) > 1), None)


def cuda_index(own: Assignment) -> int:
    """The index of a rank's GPU among those that it sees. That is its local rank, unless ranks share GPUs."""
    gpus = own.visible_gpus
    return list(dict.fromkeys(gpus)).index(gpus[own.local_rank]) if len(gpus) == own.local_size else own.local_rank


def rank_environment(options: LaunchOptions, setting: Setting, own: Assignment) -> dict[str, str]:
    """The launcher's variables, torchrun's, and those that must be set before torch and CUDA start."""
    size = options.layout.world_size
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), own.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_RANK": cuda_index(own),
        "LOCAL_WORLD_SIZE": own.local_size,
        "GROUP_RANK": own.node_rank,
        "GROUP_WORLD_SIZE": setting.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": setting.store[0],
        "MASTER_PORT": setting.store[1],
        "TORCHELASTIC_RUN_ID": options.name,
        "TORCHELASTIC_RESTART_COUNT": options.env.get("TORCHELASTIC_RESTART_COUNT", 0),
        "TORCHELASTIC_USE_AGENT_STORE": True,  # The store is up already: env:// joins it, and starts none.
        "OMP_NUM_THREADS": own.threads,
        # Ray shows an actor only its own GPU, which hides the others from NCCL's peer-to-peer paths.
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(own.visible_gpus)),
    }
    if options.ranks_per_gpu > 1 and setting.device == "cuda":
        # NCCL refuses two ranks on one GPU of one host. Told that they are on different hosts, it uses sockets.
        variables |= {"NCCL_HOSTID": f"{options.identity}-{own.rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": 1}
        if setting.store[0] == "127.0.0.1":
            variables["NCCL_SOCKET_IFNAME"] = "lo"
    if "OMP_NUM_THREADS" in {**(options.runtime_env or {}).get("env_vars", {}), **options.env}:
        del variables["OMP_NUM_THREADS"]
    return {**options.env, **{name: str(value) for name, value in variables.items()}}


def _by_node(locations: Sequence[Location]) -> dict[str, list[int]]:
    by_node: defaultdict[str, list[int]] = defaultdict(list)
    for index, location in enumerate(locations):
        by_node[location.node_id].append(index)
    return by_node


def _threads(options: LaunchOptions, device: str, node: ClusterNode | None, ranks_here: int) -> int:
    """How many threads torch is to use on one rank."""
    if options.cpus_per_rank is not None or node is None:
        return max(1, int(options.cpus_per_rank or 1))
    cores = node.total.get("CPU", 1)
    if device == "cuda":
        return max(1, min(MOST_GPU_THREADS, int(cores // (node.total.get("GPU", 1) * options.ranks_per_gpu))))
    return max(1, int(cores // ranks_here)) if node.embedded else 1
