"""Ranks as a grid with named dimensions, and groups as its slices."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from raypar.util.coords import Coords as Coords  # Stored errors name it by this module.

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DENSE_AXES = ("tp", "cp", "dp", "pp")
EXPERT_AXES = ("etp", "ep", "edp", "pp")
EMBEDDINGS = ("embedding", "position_embedding")


class Grid(NamedTuple):
    """Dimensions as (axis, size), the fastest-changing first. An axis may own more than one."""

    dims: tuple[tuple[str, int], ...]

    def array(self, *axes: Collection[str]) -> NDArray[np.int64]:
        """All ranks, with one dimension for the axes not named and then one for each collection of axes."""
        import numpy as np  # Late: the coordinator starts without numpy.

        slow_first = self.dims[::-1]
        rest = {axis for axis, _ in slow_first}.difference(*axes)
        parts = [[i for i, (axis, _) in enumerate(slow_first) if axis in part] for part in (rest, *axes)]
        shape = [size for _, size in slow_first]
        ranks = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
        moved = ranks.transpose([i for part in parts for i in part])
        return moved.reshape([math.prod(shape[i] for i in part) for part in parts])

    def members(self, rank: int, axes: Collection[str]) -> list[int]:
        """The ranks that differ from `rank` only along `axes`, in time proportional to their number."""
        found = [rank]
        stride = 1
        for axis, size in self.dims:
            if axis in axes:
                own = rank // stride % size
                found = [member + (index - own) * stride for index in range(size) for member in found]
            stride *= size
        return found

    def line(self, rank: int, axis: str) -> Sequence[int]:
        """`members` along one axis, in constant time and space unless the axis owns several dimensions."""
        own = []
        stride = 1
        for name, size in self.dims:
            if name == axis:
                first = rank - rank // stride % size * stride
                own.append(range(first, first + size * stride, stride))
            stride *= size
        return own[0] if len(own) == 1 else self.members(rank, [axis])

    def position(self, rank: int, axis: str) -> int:
        """Where `rank` stands along `axis`. Works on an array of ranks too."""
        index = 0
        weight = 1
        stride = 1
        for name, size in self.dims:
            if name == axis:
                index = index + rank // stride % size * weight
                weight *= size
            stride *= size
        return index

    def span(self, axis: str) -> int:
        """The length of the runs of consecutive ranks that no group of `axis` leaves."""
        span = 1
        stride = 1
        for name, size in self.dims:
            stride *= size
            if name == axis and size > 1:
                span = stride
        return span


def make_grid(order: tuple[str, ...], sizes: Mapping[str, int]) -> Grid:
    """Arrange the axes that have `sizes` in this `order`."""
    return Grid(tuple((axis, sizes[axis]) for axis in order if axis in sizes))
