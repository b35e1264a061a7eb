"""`raypar layout`: a layout's ranks and groups, with no cluster."""

import json
import sys
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from raypar.cli.common import console, plain_errors, read_layout
from raypar.errors import UsageError
from raypar.layout import advice
from raypar.layout.grid import DENSE_AXES, EMBEDDINGS, EXPERT_AXES, Coords
from raypar.layout.model import Layout
from raypar.layout.parser import FORMAT_VERSION
from raypar.layout.picture import layout_picture

MOST_NODES = 16
MOST_GROUPS = 8
MOST_MEMBERS = 16
COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


def layout(
    words: Annotated[
        list[str], typer.Argument(metavar="LAYOUT", help="Such as tp=2,pp=2; Megatron's flags; or a file.")
    ],
    ranks_per_node: Annotated[int, typer.Option("--ranks-per-node", "--gpus-per-node", min=1, max=1024)] = 8,
    as_json: Annotated[bool, typer.Option("--json", help="Print every rank and group, for programs.")] = False,
    svg: Annotated[bool, typer.Option("--svg", help="Print a picture, as in a notebook: --svg > layout.svg")] = False,
) -> None:
    """Draw a layout's ranks by node, and list its groups."""
    with plain_errors():
        chosen = read_layout(" ".join(words))
        if svg and as_json:
            raise UsageError("Choose --svg or --json.")
    if svg:
        sys.stdout.buffer.write(layout_picture(chosen, ranks_per_node).encode())
    elif as_json:
        print(json.dumps(_document(chosen, ranks_per_node)))
    else:
        _draw(chosen, ranks_per_node)


def _document(layout: Layout, ranks_per_node: int) -> dict[str, object]:
    axes = Coords._fields
    columns = [layout._positions(axis).tolist() for axis in axes]
    return {
        "version": FORMAT_VERSION,
        "layout": layout.model_dump(),
        "world_size": layout.world_size,
        "ranks": [
            {"rank": rank, "node": rank // ranks_per_node, **dict(zip(axes, coords, strict=True))}
            for rank, coords in enumerate(zip(*columns, strict=True))
        ],
        "groups": {kind: layout.groups(kind) for kind in (*axes, "dp-cp", "tp-pp", *EMBEDDINGS)},
    }


def _draw(layout: Layout, ranks_per_node: int) -> None:
    out = console()
    size = layout.world_size
    has_experts = layout.ep > 1 or layout.etp is not None
    out.print(
        f"{layout}: {advice.product({axis: layout._size(axis) for axis in DENSE_AXES})} rank{'s' * (size > 1)}",
        style="bold",
    )
    if has_experts:
        out.print(f"experts: {advice.product({axis: layout._size(axis) for axis in EXPERT_AXES})}")
    axes = [axis for axis in Coords._fields if layout._size(axis) > 1 and (has_experts or axis in DENSE_AXES)]
    nodes = -(-size // ranks_per_node)
    across = max(1, min(ranks_per_node, (out.width - 14) // (len(str(size)) + 3)))
    for node in range(min(nodes, MOST_NODES)):
        here = range(node * ranks_per_node, min(size, (node + 1) * ranks_per_node))
        for start in range(0, len(here), across):
            ranks = here[start : start + across]
            table = Table(f"node {node}", *map(str, ranks))
            for axis in axes:
                indices = [getattr(layout.coords(rank), axis) for rank in ranks]
                table.add_row(axis, *(Text(str(index), COLOURS[index % len(COLOURS)]) for index in indices))
            out.print(table)
    if nodes > MOST_NODES:
        out.print(f"... and {nodes - MOST_NODES:,} more nodes; --json lists everything")
    listing = Table.grid(padding=(0, 2))
    for kind in (*axes, *(["dp-cp"] * (layout.cp > 1 and layout.dp > 1)), *(["embedding"] * (layout.pp > 1))):
        grid = layout.grid(kind)
        shown = [_brief(group) for group in grid[:MOST_GROUPS].tolist()]
        listing.add_row(kind, " ".join(shown) + (f" ... {len(grid):,} groups" if len(grid) > MOST_GROUPS else ""))
    out.print(listing)
    tp = layout.grid("tp") // ranks_per_node
    if (tp[:, 0] != tp[:, -1]).any():
        out.print(f"With {ranks_per_node} ranks per node, some tp groups cross nodes, which is slow.", style="yellow")


def _brief(group: list[int]) -> str:
    members = group if len(group) <= MOST_MEMBERS else [*group[:3], "...", group[-1]]
    return f"[{','.join(map(str, members))}]"
