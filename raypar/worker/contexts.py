"""A process's place in each layout that it has been called under."""

from __future__ import annotations

from raypar.layout.model import Layout
from raypar.rank.context import Rank


class Contexts(dict[str, Rank]):
    """This process's `Rank` under each layout, made at its first use. `root` is that of the world's own layout."""

    def __init__(self, root: Rank) -> None:
        super().__init__({str(root.geometry): root})
        self.root = root
        self.apart: dict[
            str, list[str]
        ] = {}  # By generator: the axes along which it has differed under earlier layouts.

    def __missing__(self, layout: str) -> Rank:
        context = self[layout] = Rank(self.root.process, Layout.parse(layout))
        return context
