"""A world's picture: its layout on its real nodes, with each rank's device, memory and state, or its times."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from raypar.layout.geometry import Geometry
from raypar.layout.picture import Band, ranks_picture
from raypar.layout.svg import BLANK, shade
from raypar.protocol.commands import Vitals
from raypar.protocol.leases import Event
from raypar.protocol.startup import RankInfo
from raypar.util.messages import amount_of_bytes

_HUES = MappingProxyType({"idle": 0.36, "busy": 0.58, "stopped": 0.8, "silent": 0.11, "dead": 0.0})


def world_picture(
    name: str,
    layout: Geometry,
    infos: Sequence[RankInfo],
    state: str,
    vitals: Mapping[int, Vitals],
    events: Sequence[Event] = (),
) -> str:
    """Draw a world as SVG, with each rank's device, memory and state."""
    each_rank = [vitals.get(info.rank, Vitals("closed" if state == "closed" else "dead")) for info in infos]
    states = [each.state for each in each_rank]
    devices = [each.device for each in infos]
    counted = ", ".join(f"{count:,} {each}" for each, count in Counter(states).items())
    bands = [
        Band("device", "", [BLANK] * len(infos), devices),
        _memory(infos, each_rank),
        Band("state", counted, [shade(_HUES[each], 0.72) if each in _HUES else BLANK for each in states], states),
    ]
    if events:
        counts = Counter(rank for each in events if each.kind == "death" for rank in each.ranks)
        deaths = [counts[each.rank] for each in infos]
        fills = [shade(0.0, 0.85) if each else BLANK for each in deaths]
        bands.append(Band("deaths", textwrap.shorten(f"latest event, {events[-1]}", 110), fills, [*map(str, deaths)]))
    return ranks_picture(layout, _nodes(infos), bands, state, name)


def stats_picture(
    name: str,
    layout: Geometry,
    infos: Sequence[RankInfo],
    note: str,
    shares: Mapping[str, Sequence[float]],
    vitals: Sequence[Vitals],
    slow: Collection[int],
    findings: Sequence[str],
) -> str:
    """Draw `world.stats()` as SVG. `shares` has each rank's share of the time, by what it goes to."""
    bands = [
        Band(
            title,
            "",
            [shade(0.58 if title == "computing" else 0.11, 0.95 - 0.35 * min(each, 1.0)) for each in by_rank],
            [f"{each:.0%}" for each in by_rank],
        )
        for title, by_rank in shares.items()
    ]
    labels = ["slow" if each.rank in slow else "-" for each in infos]
    verdict = Band(
        "pace", " ".join(findings), [shade(0.0, 0.75) if each == "slow" else BLANK for each in labels], labels
    )
    return ranks_picture(layout, _nodes(infos), [*bands, _memory(infos, vitals), verdict], note, name)


def _nodes(infos: Sequence[RankInfo]) -> dict[str, list[int]]:
    by_node = defaultdict(list)
    for each in infos:
        by_node[each.node_id, each.node].append(each.rank)
    return {f"node {number}: {address}": ranks for number, ((_, address), ranks) in enumerate(by_node.items())}


def _memory(infos: Sequence[RankInfo], vitals: Sequence[Vitals]) -> Band:
    sizes = [each.memory for each in vitals]
    most = max(sizes)
    where = "resident in each process" if infos[0].device == "cpu" else "reserved by torch on each GPU"
    fills = [shade(0.75, 0.92 - 0.2 * each / (most or 1)) for each in sizes]
    return Band("memory", f"{where}; the most is {_size(most)}", fills, [*map(_size, sizes)])


def _size(count: int) -> str:
    return "-" if not count else amount_of_bytes(count)
