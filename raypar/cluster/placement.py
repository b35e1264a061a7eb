"""Reserving a world's resources from Ray."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raypar.cluster import placement_policy
from raypar.cluster.embedded import EMBEDDED_LABEL
from raypar.cluster.placement_policy import ClusterNode
from raypar.errors import PlacementError
from raypar.ipc.polling import wait_until
from raypar.patches.ray_internals import state
from raypar.protocol.options import LaunchOptions

SETTLE_SECONDS = 3.0  # Ray's count of free resources lags behind a world that has just closed.
TAKEOVER_SECONDS = 15.0
GROUP_PREFIX = "raypar:"


class Reservation(NamedTuple):
    """Room for some ranks in a placement group, which raypar may have made itself."""

    group: Any
    owned: bool
    bundles: list[int]  # One index per rank.
    demand: dict[str, float]
    device: str
    nodes: dict[str, ClusterNode]

    def release(self) -> None:
        if self.owned:
            remove_placement_group(self.group)


class Shortage(NamedTuple):
    """Why the ranks do not fit."""

    message: str
    hopeless: bool  # The ranks would not fit even if everything were free.


def reserve(options: LaunchOptions, tell: Callable[[str], None]) -> Reservation:
    """Reserve room for every rank, or raise PlacementError with nothing held. Blocks for up to `start_timeout`."""
    attempt = _in_given_group if options.placement_group is not None else _in_own_group
    outcomes: list[Reservation | Shortage] = []

    def is_settled() -> bool:
        outcomes.append(outcome := attempt(options, survey(), tell))
        return isinstance(outcome, Reservation) or outcome.hopeless

    wait_until(is_settled, min(SETTLE_SECONDS, options.start_timeout), longest_pause=0.05)
    if isinstance(outcomes[-1], Shortage):
        raise PlacementError(outcomes[-1].message)
    return outcomes[-1]


def survey() -> dict[str, ClusterNode]:
    """The nodes that take new work."""
    free = state.available_resources_per_node()
    leaving = draining()
    return {
        node["NodeID"]: ClusterNode(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Resources"],
            free.get(node["NodeID"], {}),
            EMBEDDED_LABEL in node.get("Labels", {}),
        )
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in leaving
    }


def draining() -> set[str]:
    """The nodes that Ray is about to take away."""
    return set(state.state.get_draining_nodes())


def one_by_one(options: LaunchOptions, reservation: Reservation) -> list[Reservation]:
    """Swap a group of raypar's own for one for each rank, on the same nodes. A group can be freed only as a whole."""
    homes = placement_group_table(reservation.group)["bundles_to_node_id"]
    reservation.release()
    groups = [
        placement_group(
            [reservation.demand], name=_group_name(options), bundle_label_selector=[{"ray.io/node-id": homes[bundle]}]
        )
        for bundle in reservation.bundles
    ]
    singles = [reservation._replace(group=group, bundles=[0]) for group in groups]
    if not all(group.wait(TAKEOVER_SECONDS) for group in groups):
        for single in singles:
            single.release()
        raise PlacementError(f"Another job took the room for {options.layout} as it was being reserved. Try again.")
    return singles


def release_all(options: LaunchOptions) -> None:
    """Free what an earlier life of this world's coordinator had reserved."""
    for key, group in placement_group_table().items():
        if group["name"].startswith(f"{GROUP_PREFIX}{options.name}:") and group["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(key))))


def has_cpu_for_tasks() -> bool:
    """Whether an ordinary Ray task can run while the present placement groups last, if need be on a new node."""
    free = {name: node.total.get("CPU", 0) for name, node in survey().items()}
    for group in ray.util.placement_group_table().values():
        for bundle, node in group["bundles_to_node_id"].items():
            if group["state"] == "CREATED" and node in free:
                free[node] -= group["bundles"][bundle].get("CPU", 0)
    return any(cpus >= 1 for cpus in free.values()) or any(node_type.get("CPU", 0) >= 1 for node_type in _growth())


def bundles_for(options: LaunchOptions) -> tuple[list[dict[str, float]], str]:
    """The bundles and strategy of a placement group that another will reserve, when there is room. Spares' are last."""
    nodes = survey()
    growth = _growth()
    layout = options.layout
    demand = _device_and_demand(options, nodes, growth)[1]
    room = [_room(options, node.total, demand) for node in nodes.values()]
    plan = placement_policy.plan_bundles(
        layout,
        room + [_room(options, node_type, demand) for node_type in growth] * layout.world_size,
        options.ranks_per_gpu,
    )
    if plan is None:
        raise PlacementError(f"{_shortage(options, demand, nodes)}\nUse a smaller layout, or add nodes.")
    strategy = "PACK" if options.heals else plan.strategy
    return [*_bundles(options, demand, plan), *[demand] * options.spares], strategy


def _device_and_demand(
    options: LaunchOptions, nodes: Mapping[str, ClusterNode], growth: list[Mapping[str, float]]
) -> tuple[str, dict[str, float]]:
    has_gpus = any(resources.get("GPU") for resources in (*(node.total for node in nodes.values()), *growth))
    device = placement_policy.choose_device(options, has_gpus)
    return device, placement_policy.rank_demand(options, device, all(node.embedded for node in nodes.values()))


def _group_name(options: LaunchOptions) -> str:
    return f"{GROUP_PREFIX}{options.name}:{time.time_ns():x}"


def _room(options: LaunchOptions, resources: Mapping[str, float], demand: Mapping[str, float]) -> int:
    """How many ranks fit in these resources."""
    return placement_policy.capacity(resources, demand, options.ranks_per_gpu)


def _bundles(
    options: LaunchOptions, demand: Mapping[str, float], plan: placement_policy.BundlePlan
) -> list[dict[str, float]]:
    count = options.layout.world_size // plan.per_bundle
    return [{name: round(amount * plan.per_bundle, 4) for name, amount in demand.items()} for _ in range(count)]


def _in_own_group(
    options: LaunchOptions, nodes: dict[str, ClusterNode], tell: Callable[[str], None]
) -> Reservation | Shortage:
    """Try once to reserve a new placement group."""
    layout = options.layout
    growth = _growth()
    device, demand = _device_and_demand(options, nodes, growth)
    plan = placement_policy.plan_bundles(
        layout,
        [_room(options, node.free, demand) for node in nodes.values()],
        options.ranks_per_gpu,
    )
    wait = SETTLE_SECONDS
    if plan is None and (largest := max((_room(options, node_type, demand) for node_type in growth), default=0)):
        block = placement_policy.bundle_block(layout, options.ranks_per_gpu)
        plan = placement_policy.BundlePlan(block if largest >= block else 1, "PACK")
        wait = options.start_timeout
        tell(f"Waiting up to {wait:g} s for the autoscaler. {_shortage(options, demand, nodes)}")
    if plan is not None:
        group = placement_group(_bundles(options, demand, plan), plan.strategy, _group_name(options))
        if group.wait(wait):
            bundles = [rank // plan.per_bundle for rank in range(layout.world_size)]
            return Reservation(group, True, bundles, demand, device, nodes if wait == SETTLE_SECONDS else survey())
        remove_placement_group(group)
    hopeless = sum(_room(options, node.total, demand) for node in nodes.values()) < layout.world_size
    remedy = "Use a smaller layout, or add nodes" if hopeless else "Free some of that, or use a smaller layout"
    if "GPU" in demand:
        remedy += "; ranks_per_gpu lets ranks share a GPU, slowly; device='cpu' needs no GPUs."
    else:
        remedy += "; a smaller cpus_per_rank shares cores."
    return Shortage(f"{_shortage(options, demand, nodes)}{_holders(demand, nodes)}\n{remedy}", hopeless)


def _in_given_group(
    options: LaunchOptions, nodes: dict[str, ClusterNode], tell: Callable[[str], None]
) -> Reservation | Shortage:
    """Try once to fit the ranks into the user's placement group."""
    group = options.placement_group
    layout = options.layout
    stage = placement_group_table(group).get("state")
    has_lost_node = stage == "RESCHEDULING"  # Its other bundles can still be used.
    if stage == "REMOVED" or not (has_lost_node or group.wait(options.start_timeout)):
        return Shortage("The given placement_group is not ready: it was removed, or the cluster cannot hold it.", True)
    specs = group.bundle_specs
    homes = placement_group_table(group)["bundles_to_node_id"]
    device = placement_policy.choose_device(options, any(spec.get("GPU") for spec in specs))
    shares_cores = all(node.embedded for node in nodes.values()) and specs[-1].get("CPU", 1) % 1 > 0
    demand = placement_policy.rank_demand(options, device, shares_cores)
    if options.cpus_per_rank is None and device == "cuda":
        del demand["CPU"]  # The group's GPUs may be shared by more ranks than it has CPUs.
    room: defaultdict[str, list[int]] = defaultdict(list)
    for index, node_id in sorted(homes.items()):
        free = nodes[node_id].free if node_id in nodes else {}
        left = {name: free.get(f"{name}_group_{index}_{group.id.hex()}", 0) for name in demand}
        room[node_id] += [index] * _room(options, left, demand)
    bundles = placement_policy.fill_bundles(layout, room)
    if bundles is not None:
        return Reservation(group, False, bundles, demand, device, nodes)
    return Shortage(
        f"{_need(options, demand)} The placement group, with bundles {specs[:8]}{'...' * (len(specs) > 8)}, has room "
        f"for {sum(map(len, room.values()))} now. Reserve raypar.bundles(layout) for the world, beside your own bundle.",
        sum(_room(options, spec, demand) for spec in specs) < layout.world_size,
    )


def _growth() -> list[Mapping[str, float]]:
    """The resources of each kind of node that the autoscaler may add."""
    config = state.state.get_cluster_config()
    kinds = config.node_group_configs if config else ()
    # A cluster without an autoscaler lists its own nodes here, each under its id.
    return [dict(kind.resources) for kind in kinds if kind.max_count != 0 and not kind.name.startswith("node_")]


def _need(options: LaunchOptions, demand: Mapping[str, float]) -> str:
    size = options.layout.world_size
    return f"Layout {options.layout} needs {size} × ({_amounts(demand)}), that is {_amounts(demand, size)}."


def _shortage(options: LaunchOptions, demand: Mapping[str, float], nodes: Mapping[str, ClusterNode]) -> str:
    """Say what the layout needs, and what each node has free."""
    lines = [
        f"\n  node {node.address} ({node.id[:8]}): "
        + ", ".join(f"{node.free.get(name, 0):g} of {node.total.get(name, 0):g} {name}" for name in demand)
        for node in sorted(nodes.values(), key=lambda node: -_room(options, node.free, demand))
    ]
    more = f"\n  and {len(lines) - 16} more nodes" if len(lines) > 16 else ""
    return f"{_need(options, demand)} Free now:{''.join(lines[:16])}{more}"


def _holders(demand: Mapping[str, float], nodes: Mapping[str, ClusterNode]) -> str:
    """Say which worlds and placement groups hold the resources that are short."""
    rest = {name: sum(node.total.get(name, 0) - node.free.get(name, 0) for node in nodes.values()) for name in demand}
    by_holder: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for group in placement_group_table().values():
        held = {name: sum(bundle.get(name, 0) for bundle in group["bundles"].values()) for name in demand}
        if group["state"] == "CREATED" and any(held.values()):
            holder = f"placement group {group['name'] or group['placement_group_id']}"
            with contextlib.suppress(IndexError):
                name = group["name"].split(GROUP_PREFIX)[1].split(":")[0]
                holder = f"raypar world {name!r} (to free it: raypar.attach({name!r}).close(), or `raypar stop {name}`)"
            by_holder[holder].update(held)
            rest = {name: amount - held[name] for name, amount in rest.items()}
    lines = [f"{_amounts(held)} by {holder}" for holder, held in by_holder.items()]
    if any(amount > 1e-3 for amount in rest.values()):
        lines.append(f"{_amounts(rest)} by other actors and tasks (`ray list actors` shows them)")
    return "\nHeld:" + "".join(f"\n  {line}" for line in lines[:16]) if lines else ""


def _amounts(resources: Mapping[str, float], times: int = 1) -> str:
    return ", ".join(f"{amount * times:g} {name}" for name, amount in resources.items() if amount > 1e-6)
