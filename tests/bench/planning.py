"""Planning the placement and the broadcast of a large world, on simulated nodes."""

import pickle
import random

import raypar
from raypar.cluster import placement_policy
from raypar.protocol.startup import Location
from raypar.world.launch import options_for
from tests.bench.common import Result, in_turns


def _planner(count):
    layout = raypar.Layout.fit(8 * count, tp=8, pp=1 + (count % 2 == 0))
    options = options_for(layout)
    room = {"CPU": 64, "GPU": 8}
    nodes = {f"{index:056x}": placement_policy.ClusterNode(f"{index:056x}", "", room, room) for index in range(count)}
    placed = [Location(node, "", 0, 0.0, (str(gpu),), "") for node in nodes for gpu in range(8)]
    random.Random(0).shuffle(placed)

    def plan():
        demand = placement_policy.rank_demand(options, "cuda", embedded=False)
        assert placement_policy.plan_bundles(
            layout, [placement_policy.capacity(node.free, demand) for node in nodes.values()]
        )
        ordered = [placed[index] for index in placement_policy.number_ranks(layout, placed)]
        assignments = placement_policy.assign(options, "cuda", ordered, nodes)
        assert placement_policy.split_tp_group(assignments) is None
        return [pickle.dumps(each) for each in assignments]

    return plan


def measure():
    large, tenth = in_turns([_planner(2048), _planner(204)], rounds=5, each=1)
    name = "planning 16,384 ranks on 2,048 nodes"
    yield Result(name, large, "the limit", [1.0], at_most=1)
    yield Result(name, large, "a tenth of them", tenth, at_most=15)
