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
    states = [vitals.state for vitals in each_rank]
    devices = [info.device for info in infos]
    counted = ", ".join(f"{count:,} {state}" for state, count in Counter(states).items())
    bands = [
        Band("device", "", [BLANK] * len(infos), devices),
        _memory(infos, each_rank),
        Band("state", counted, [shade(_HUES[state], 0.72) if state in _HUES else BLANK for state in states], states),
    ]
    if events:
        counts = Counter(rank for event in events if event.kind == "death" for rank in event.ranks)
        deaths = [counts[info.rank] for info in infos]
        fills = [shade(0.0, 0.85) if death else BLANK for death in deaths]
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
            [shade(0.58 if title == "computing" else 0.11, 0.95 - 0.35 * min(share, 1.0)) for share in by_rank],
            [f"{share:.0%}" for share in by_rank],
        )
        for title, by_rank in shares.items()
    ]
    labels = ["slow" if info.rank in slow else "-" for info in infos]
    verdict = Band(
        "pace", " ".join(findings), [shade(0.0, 0.75) if label == "slow" else BLANK for label in labels], labels
    )
    return ranks_picture(layout, _nodes(infos), [*bands, _memory(infos, vitals), verdict], note, name)


def _nodes(infos: Sequence[RankInfo]) -> dict[str, list[int]]:
    by_node = defaultdict(list)
    for info in infos:
        by_node[info.node_id, info.node].append(info.rank)
    return {f"node {number}: {address}": ranks for number, ((_, address), ranks) in enumerate(by_node.items())}


def _memory(infos: Sequence[RankInfo], vitals: Sequence[Vitals]) -> Band:
    sizes = [rank_vitals.memory for rank_vitals in vitals]
    most = max(sizes)
    where = "resident in each process" if infos[0].device == "cpu" else "reserved by torch on each GPU"
    fills = [shade(0.75, 0.92 - 0.2 * size / (most or 1)) for size in sizes]
    return Band("memory", f"{where}; the most is {_size(most)}", fills, [*map(_size, sizes)])


def _size(count: int) -> str:
    return "-" if not count else amount_of_bytes(count)
