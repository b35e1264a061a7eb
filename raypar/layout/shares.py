"""Sharing things out among ranks, whether or not the numbers divide."""

from __future__ import annotations

import itertools

from raypar.layout.fields import whole_number


def share_bounds(rows: int, parts: int) -> list[tuple[int, int]]:
    """Contiguous shares that differ by at most one row, the longer ones first."""
    base, extra = divmod(rows, parts)
    starts = [part * base + min(part, extra) for part in range(parts + 1)]
    return list(itertools.pairwise(starts))


def partition_layers(n: int, pp: int, vpp: int | None = None) -> list[list[range]]:
    """Give each of `n` layers one owner. The result has, for each stage, the layers of each of its `vpp` chunks.

    >>> partition_layers(7, pp=2, vpp=2)
    [[range(0, 2), range(4, 6)], [range(2, 4), range(6, 7)]]
    """
    n = whole_number("n", n, least=0)
    pp = whole_number("pp", pp)
    chunks = [range(*bounds) for bounds in share_bounds(n, pp * whole_number("vpp", 1 if vpp is None else vpp))]
    return [chunks[stage::pp] for stage in range(pp)]
