"""Sharing things out among ranks, whether or not the numbers divide."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from raypar.layout.fields import whole_number


def share_bounds(rows: int, parts: int) -> list[tuple[int, int]]:
    """Contiguous shares that differ by at most one row, the longer ones first."""
    base, extra = divmod(rows, parts)
    starts = [part * base + min(part, extra) for part in range(parts + 1)]
    return list(itertools.pairwise(starts))


def share_of(rows: int, parts: int, index: int) -> tuple[int, int]:
    """The start and the length of one of `share_bounds`, without working out the others."""
    base, extra = divmod(rows, parts)
    return index * base + min(index, extra), base + (index < extra)


def weighted_bounds(weights: Sequence[float], parts: int) -> list[tuple[int, int]]:
    """Contiguous shares whose heaviest is as light as can be. None is empty if there are rows enough.

    >>> weighted_bounds([9, 1, 1, 1, 4, 2], 2)
    [(0, 1), (1, 6)]
    """
    totals = [0.0, *itertools.accumulate(weights)]
    rows = len(weights)
    if rows <= parts or not totals[-1]:
        return share_bounds(rows, parts)

    def edges(most: float) -> list[int]:
        """Each share takes all that it can, but leaves a row for every later one."""
        found = [0]
        for later in reversed(range(parts)):
            found.append(min(bisect.bisect_right(totals, totals[found[-1]] + most) - 1, rows - later))
        return found

    too_light = max(weights)
    enough = 2 * totals[-1]
    for _ in range(60):  # As many halvings as a float has bits, and a few more.
        middle = (too_light + enough) / 2
        if edges(middle)[-1] == rows:
            enough = middle
        else:
            too_light = middle
    return list(itertools.pairwise(edges(enough)))


def share_sizes(count: int, parts: int) -> list[int]:
    """The lengths of `share_bounds`."""
    return [(count + parts - 1 - part) // parts for part in range(parts)]


def partition_layers(n: int, pp: int, vpp: int | None = None) -> list[list[range]]:
    """Give each of `n` layers one owner. The result has, for each stage, the layers of each of its `vpp` chunks.

    >>> partition_layers(7, pp=2, vpp=2)
    [[range(0, 2), range(4, 6)], [range(2, 4), range(6, 7)]]
    """
    n = whole_number("n", n, least=0)
    pp = whole_number("pp", pp)
    chunks = [range(*bounds) for bounds in share_bounds(n, pp * whole_number("vpp", 1 if vpp is None else vpp))]
    return [chunks[stage::pp] for stage in range(pp)]
