"""Which rank holds which slice of a tensor. Each rank says what it holds, and the kernel draws them together."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from raypar.layout.svg import BLANK, LETTER, Drawing, colour
from raypar.notebook.folded_output import label

MOST_CUTS = 32  # Along one dimension.


def held_of(value: Any, variables: Iterable[Any]) -> dict[str, Any] | None:
    """Describe this rank's slice of a DTensor, of a layer of raypar.nn, or of a parameter of one of the `variables`."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor | torch.nn.Module):
        return None
    from raypar.nn.shards.info import shards_of
    from raypar.nn.shards.inventory import LocalShard, is_dtensor

    if isinstance(value, torch.nn.Module):
        tensor = getattr(value, "weight", None)
        shard = shards_of(value).get("weight")
    else:
        models = [
            variable
            for variable in variables
            if isinstance(variable, torch.nn.Module) and isinstance(value, torch.nn.Parameter)
        ]
        found = ((layer, *named) for model in models for layer in model.modules() for named in shards_of(layer).items())
        tensor = value
        shard = next((shard for layer, name, shard in found if getattr(layer, name) is value), None)
    if tensor is None or not (shard or is_dtensor(tensor)) or not tensor.ndim or not tensor.numel():
        return None
    held = LocalShard(tensor, shard)
    boxes = [[(at, at + size) for at, size in zip(offsets, data.shape, strict=True)] for offsets, data in held.blocks()]
    partial = any(placement.is_partial() for placement in getattr(tensor, "placements", ()))
    return {
        "title": f"{str(tensor.dtype).removeprefix('torch.')}{list(held.shape)}{', as partial sums' * partial}",
        "shape": held.shape,
        "boxes": boxes,
    }


def slices_picture(by_rank: Mapping[int, Mapping[str, Any]]) -> tuple[str, str]:
    """Draw the ranks' slices. Returns the SVG, and the same in words."""
    first = next(iter(by_rank.values()))
    shape = first["shape"]
    boxes = [(rank, box) for rank, slices in sorted(by_rank.items()) for box in slices["boxes"]]
    cuts = [sorted({0, size, *(edge for _, box in boxes for edge in box[dim])}) for dim, size in enumerate(shape)]
    dims = sorted(sorted(range(len(shape)), key=lambda dim: -len(cuts[dim]))[:2])
    rows = list(itertools.pairwise(cuts[dims[0]]))[:MOST_CUTS] if len(dims) == 2 else [(0, 1)]
    columns = list(itertools.pairwise(cuts[dims[-1]]))[:MOST_CUTS]
    cells = {}
    for row, column in itertools.product(rows, columns):
        spans = {dims[0]: row, dims[-1]: column}
        holders = {
            rank for rank, box in boxes if all(box[dim][0] <= span[0] < box[dim][1] for dim, span in spans.items())
        }
        where = ", ".join(f"{spans[dim][0]}:{spans[dim][1]}" if dim in spans else ":" for dim in range(len(shape)))
        cells[row, column] = label(holders) if holders else "", where
    names = list(dict.fromkeys(name for name, _ in cells.values()))
    least = min(max(8, *map(len, names)), 24) * LETTER + 10
    xs = [*itertools.accumulate((max(least, 420 * (b - a) / shape[dims[-1]]) for a, b in columns), initial=60.0)]
    ys = [
        *itertools.accumulate(
            (max(22, 150 * (b - a) / shape[dims[0]] * (len(dims) - 1)) for a, b in rows), initial=40.0
        )
    ]
    drawing = Drawing()
    cut_short = any(len(cuts[dim]) - 1 > MOST_CUTS for dim in dims)
    axes = f"; down: dim {dims[0]}, across: dim {dims[1]}" if len(shape) > 2 else ""
    drawing.text(1, 14, first["title"] + axes + f"; the first {MOST_CUTS} slices" * cut_short, size=13, bold=True)
    for x, edge in zip(xs, cuts[dims[-1]], strict=False):
        drawing.text(x, 34, str(edge), anchor="middle")
    for y, edge in zip(ys, cuts[dims[0]] if len(dims) == 2 else (), strict=False):
        drawing.text(52, y + 7 - 6 * (y > ys[0]), str(edge), anchor="end")
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        name, where = cells[row, column]
        fill = colour(names.index(name)) if name else BLANK
        shown = name if len(name) <= 24 else f"{name[:21]}..."
        drawing.box(xs[j], ys[i], xs[j + 1] - xs[j] - 2, ys[i + 1] - ys[i] - 2, fill, shown, f"[{where}] {name}")
    words = "\n".join([first["title"], *(f"  [{where}] on {name}" for name, where in cells.values() if name)])
    return drawing.finish(first["title"]), words
