"""Drawing ranks by node, with each axis's groups by colour."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raypar.layout import advice
from raypar.layout.geometry import Geometry
from raypar.layout.grid import DENSE_AXES, Coords
from raypar.layout.svg import LETTER, Drawing, colour

WIDTH = 880
MOST_LABELLED = 64  # Beyond this, ranks are small squares, in one panel per axis.
MOST_DRAWN = 2048


class Band(NamedTuple):
    """One row of the picture, with a colour and a label for every rank."""

    name: str
    caption: str
    fills: Sequence[str]
    labels: Sequence[str]
    picked: Collection[str] = ()  # In a panel, all other labels are faint. Dozens of colours at once show nothing.


def layout_picture(layout: Geometry, ranks_per_node: int = 8) -> str:
    """Draw a layout as SVG, on nodes of `ranks_per_node`."""
    drawn = range(min(layout.world_size, MOST_DRAWN))
    nodes = {f"node {number}": drawn[at : at + ranks_per_node] for number, at in enumerate(drawn[::ranks_per_node])}
    return ranks_picture(layout, nodes, (), f"{ranks_per_node} ranks per node" if len(nodes) > 1 else "")


def ranks_picture(
    layout: Geometry, nodes: Mapping[str, Sequence[int]], more: Sequence[Band], note: str, name: str = ""
) -> str:
    """Draw ranks on their `nodes` as SVG, with a band for each axis and then the `more` bands."""
    size = layout.world_size
    drawing = Drawing()
    title = f"{name}{': ' * bool(name)}{layout}"
    product = advice.product({axis: layout._size(axis) for axis in DENSE_AXES})
    notes = [f"{product} rank{'s' * (size > 1)}", note, f"the first {MOST_DRAWN:,} are drawn" * (size > MOST_DRAWN)]
    drawing.text(1, 14, title, size=13, bold=True)
    drawing.text(1, 31, "; ".join(filter(None, notes)))
    has_experts = layout.ep > 1 or layout.etp is not None
    axes = [axis for axis in Coords._fields if layout._size(axis) > 1 and (has_experts or axis in DENSE_AXES)]
    bands = [*(_groups(layout, axis) for axis in axes), *more]
    shown = {node: kept for node, ranks in nodes.items() if (kept := [rank for rank in ranks if rank < MOST_DRAWN])}
    (_labelled if size <= MOST_LABELLED else _panels)(drawing, shown, bands, 44)
    return drawing.finish(title)


def _groups(layout: Geometry, axis: str) -> Band:
    """Make the band that colours ranks by their group along one axis."""
    grid = layout._grid_of((axis,))
    count = layout._size(axis)
    stride = grid.span(axis) // count
    numbers: dict[int, int] = {}
    firsts = (grid.line(rank, axis)[0] for rank in range(min(layout.world_size, MOST_DRAWN)))
    of_rank = [numbers.setdefault(first, len(numbers)) for first in firsts]
    groups = layout.world_size // count
    members = ", ".join(map(str, grid.line(0, axis)[:4])) + ", ..." * (count > 4)
    caption = f"{groups:,} group{'s' * (groups > 1)} of {count}, such as ranks {members}" + f" (every {stride})" * (
        count > 4 and stride > 1
    )
    picked = [0, 1, len(numbers) // 2 + 2, len(numbers) - 1] * (len(numbers) > 8 and layout.world_size > MOST_LABELLED)
    fills = [colour(picked.index(value) if value in picked else value) for value in of_rank]
    return Band(axis, caption, fills, [*map(_letters, of_rank)], [*map(_letters, picked)])


def _letters(number: int) -> str:
    """Name a group as a spreadsheet names a column: A to Z, then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _labelled(drawing: Drawing, nodes: Mapping[str, Sequence[int]], bands: Sequence[Band], top: float) -> None:
    """A column per rank, and a row per band."""
    step = max([34, *(len(label) * LETTER + 12 for band in bands for label in band.labels)])
    left = max([5, *(len(band.name) + 1 for band in bands)]) * LETTER + 4
    across = max(1, int((WIDTH - left - 12) // step))
    height = 42 + 22 * len(bands)
    x, y = WIDTH + 0.0, top - height - 8
    for node, ranks in nodes.items():
        for part in (ranks[at : at + across] for at in range(0, len(ranks), across)):
            width = max(len(part) * step + 8, len(node) * LETTER + 12)
            if x + width > WIDTH:
                x, y = left, y + height + 8
                for row, name in enumerate(["rank", *(band.name for band in bands)]):
                    drawing.text(left - 6, y + 32 + 22 * row - 2 * (row > 0), name, anchor="end", bold=row > 0)
            drawing.box(x, y, width, height, "none")
            drawing.text(x + 6, y + 14, node)
            for column, rank in enumerate(part):
                at = x + 5 + column * step
                drawing.text(at + step / 2 - 1, y + 32, str(rank), anchor="middle", bold=True)
                for row, band in enumerate(bands):
                    drawing.box(at, y + 38 + 22 * row, step - 2, 20, band.fills[rank], band.labels[rank])
            x += width + 8
    for row, band in enumerate(band for band in bands if band.caption):
        drawing.text(1, y + height + 18 + 15 * row, f"{band.name}: {band.caption}")


def _panels(drawing: Drawing, nodes: Mapping[str, Sequence[int]], bands: Sequence[Band], y: float) -> None:
    """A panel per band. In each, a node is a strip of squares."""
    strips = [(node, ranks[at : at + 64]) for node, ranks in nodes.items() for at in range(0, len(ranks), 64)]
    longest = max(len(ranks) for _, ranks in strips)
    across = 2 ** max(0, (64 // longest).bit_length() - 1)
    gap = min(7, 60 // across)
    step = (WIDTH - 46 - gap * across) // (across * longest)
    for band in bands:
        drawing.text(1, y + 12, band.name, bold=True)
        drawing.text(
            max(46, (len(band.name) + 1) * LETTER), y + 12, band.caption + "; four stand out" * bool(band.picked)
        )
        y += 19
        for index, (node, ranks) in enumerate(strips):
            x = 46 + index % across * (longest * step + gap)
            top = y + index // across * 12
            if index % across == 0:
                drawing.text(40, top + 8, str(ranks[0]), size=9, anchor="end")
            for column, rank in enumerate(ranks):
                faint = bool(band.picked) and band.labels[rank] not in band.picked
                tip = f"rank {rank} on {node}: {band.name} {band.labels[rank]}"
                drawing.box(x + column * step, top, step - 1, 10, band.fills[rank], tip=tip, faint=faint)
        y += -(-len(strips) // across) * 12 + 8
