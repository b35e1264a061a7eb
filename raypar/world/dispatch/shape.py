"""What calls need to know of a layout, worked out once."""

from __future__ import annotations

from raypar.layout.model import Layout


class Shape:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.text = str(layout)
        self.size = layout.world_size
        self.replica_of: list[int] = layout._positions("dp").tolist()  # By rank.
        self.leaders = layout.ranks(pp=layout.pp - 1, tp=0, cp=0)  # By replica: the rank whose result counts.
