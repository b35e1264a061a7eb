"""What calls need to know of a layout, worked out once."""

from __future__ import annotations

from raypar.errors import UsageError
from raypar.layout.model import Layout


class Shape:
    """A layout, with its text and the ranks that answer for each replica."""

    def __init__(self, layout: Layout, is_view: bool = False) -> None:
        """A view's layout is fixed. Any other shape stands for the world's own layout, which may change."""
        self.layout = layout
        self.is_view = is_view
        self.text = str(layout)
        self.size = layout.world_size
        self.replica_of: list[int] = layout._positions("dp").tolist()  # By rank.
        self.leaders = layout.ranks(pp=layout.pp - 1, tp=0, cp=0)  # By replica: the rank whose result counts.

    def on(self, world: Shape) -> Shape:
        """What this stands for, in a world whose own layout is now that."""
        if self.is_view and self.size != world.size:
            raise UsageError(f"This is a {self.text} view of a world that has become {world.text}. Make a new one.")
        return self if self.is_view else world
