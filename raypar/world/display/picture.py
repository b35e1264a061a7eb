"""A world's picture: its layout on its real nodes, with each rank's device, memory and state."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from raypar.layout.geometry import Geometry
from raypar.layout.picture import Band, ranks_picture
from raypar.layout.svg import BLANK, shade
from raypar.protocol.commands import Vitals
from raypar.protocol.leases import Event
from raypar.protocol.startup import RankInfo
from raypar.wording import amount_of_bytes

_HUES = MappingProxyType({"idle": 0.36, "busy": 0.58, "stopped": 0.8, "silent": 0.11, "dead": 0.0})


def world_picture(
    name: str,
    layout: Geometry,
    infos: Sequence[RankInfo],
    state: str,
    vitals: Mapping[int, Vitals],
    events: Sequence[Event] = (),
) -> str:
    by_node = defaultdict(list)
    for each in infos:
        by_node[each.node_id, each.node].append(each.rank)
    nodes = {f"node {number}: {address}": ranks for number, ((_, address), ranks) in enumerate(by_node.items())}
    each_rank = [vitals.get(info.rank, Vitals("closed" if state == "closed" else "dead")) for info in infos]
    sizes = [each.memory for each in each_rank]
    states = [each.state for each in each_rank]
    most = max(sizes)
    devices = [each.device for each in infos]
    counted = ", ".join(f"{count:,} {each}" for each, count in Counter(states).items())
    where = "resident in each process" if devices[0] == "cpu" else "reserved by torch on each GPU"
    bands = [
        Band("device", "", [BLANK] * len(infos), devices),
        Band(
            "memory",
            f"{where}; the most is {_size(most)}",
            [shade(0.75, 0.92 - 0.2 * each / (most or 1)) for each in sizes],
            [*map(_size, sizes)],
        ),
        Band("state", counted, [shade(_HUES[each], 0.72) if each in _HUES else BLANK for each in states], states),
    ]
    if events:
        counts = Counter(rank for each in events if each.kind == "death" for rank in each.ranks)
        deaths = [counts[each.rank] for each in infos]
        fills = [shade(0.0, 0.85) if each else BLANK for each in deaths]
        bands.append(Band("deaths", textwrap.shorten(f"latest event, {events[-1]}", 110), fills, [*map(str, deaths)]))
    return ranks_picture(layout, nodes, bands, state, name)


def _size(count: int) -> str:
    return "-" if not count else amount_of_bytes(count)
