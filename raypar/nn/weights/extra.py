"""A checkpoint's `extra`, which may differ between ranks, as a scheduler's state does between pipeline stages."""

from __future__ import annotations

from collections.abc import Sequence

from raypar.errors import UsageError
from raypar.layout.geometry import Geometry
from raypar.layout.grid import DENSE_AXES
from raypar.rank.context import Rank


def owners_of(digests: Sequence[int | None]) -> list[int]:
    """Find, for each rank, the first rank with the same `extra`. One with none takes the first that there is."""
    first: dict[int | None, int] = {}
    for rank, digest in enumerate(digests):
        if digest is not None:
            first.setdefault(digest, rank)
    return [first.get(digest, min(first.values(), default=0)) for digest in digests]


def owner_for(me: Rank, owners: Sequence[int], saved: Geometry, chosen: int | None) -> int:
    """The rank of the `saved` layout whose `extra` this one gets: that in its place along the axes where it differs."""
    if chosen is not None:
        if chosen not in range(len(owners)):
            raise UsageError(f"extra_from must be a rank of {saved}, under which this was saved, not {chosen!r}.")
        return owners[chosen]
    differing = [
        axis for axis in DENSE_AXES if any(len({owners[rank] for rank in group}) > 1 for group in saved.groups(axis))
    ]
    for axis in differing:
        if saved._size(axis) != me.size(axis) or (axis == "pp" and saved.vpp != me.layout.vpp):
            raise UsageError(
                f"This checkpoint's extra differed over {axis} when it was saved under {saved}, so none is right under "
                f"{me.layout}. Nothing has been changed. Keep that {axis}, or pass extra_from=0 to get rank 0's."
            )
    return owners[saved.ranks(**{axis: getattr(me.coords, axis) for axis in differing})[0]]
