"""The layouts that a world may fall back on when it has lost ranks, and has no room for others."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from raypar.coordinator.state.ledger import StateSnapshot
from raypar.errors import LayoutError
from raypar.layout.geometry import Geometry

FULLEST = 0.95  # Of a GPU.


def smaller_layouts(layout: Geometry, min_dp: int, snapshot: StateSnapshot | None) -> list[Geometry]:
    """List the layouts that have fewer ranks than this one.

    The best first. dp drops as far as `min_dp`, and then tp or pp does, while the model would still fit. Of two that
    are as large, the one with the smaller pp is better, since its stages are idle for less of the time.
    """
    fewer_replicas = [candidate for dp in range(layout.dp - 1, min_dp - 1, -1) for candidate in _changed(layout, dp=dp)]
    base = (fewer_replicas or [layout])[-1]
    footprint = (
        max(part.footprint for part in snapshot.parts) * snapshot.layout.tp * snapshot.layout.pp if snapshot else 0
    )
    sizes = itertools.product(range(layout.tp, 0, -1), range(layout.pp, 0, -1))
    fitting = [(tp, pp) for tp, pp in sizes if (tp, pp) != (layout.tp, layout.pp) and footprint <= FULLEST * tp * pp]
    fitting.sort(key=lambda size: (-size[0] * size[1], size[1]))
    return [*fewer_replicas, *(candidate for tp, pp in fitting for candidate in _changed(base, tp=tp, pp=pp))]


def _changed(layout: Geometry, **sizes: int) -> Iterator[Geometry]:
    """Yield the layout with these sizes changed; or nothing if there is none, as when the experts cannot be spread over
    so few ranks.
    """
    from raypar.layout.model import Layout

    with contextlib.suppress(LayoutError):
        yield Layout(**{**layout._changed(), **sizes})._plain()
