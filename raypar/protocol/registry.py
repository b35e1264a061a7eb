"""What a world knows of its spawned objects, so that a restart can bring them back."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Task
from raypar.rank.marks import StatefulMark


class SpawnKind(enum.Enum):
    """What a spawned object has to do with state."""

    PLAIN = enum.auto()
    HOLDER = enum.auto()  # It has no mark, but was built from a stateful object, and so may change that.
    REBUILT = enum.auto()  # Its constructor rebuilds everything.
    STATEFUL = enum.auto()


@dataclass
class Recipe:
    """How to build a spawned object again."""

    name: str
    tasks: Sequence[Task]
    needs: frozenset[str]  # The keys of the objects among its arguments.
    world_layout: Geometry  # When it was spawned.
    dropped: bool = False
    stateful: StatefulMark | None = None
    portable: Task | None = None  # The task for any rank of any layout, if there can be one.

    def task_for(self, rank: int, layout: Geometry) -> Task:
        """Return the task that builds the object on one rank. `layout` is the world's own, which may have changed since."""
        return self.tasks[rank] if self.portable is None else self.portable._replace(layout=str(layout))


class Published(NamedTuple):
    """How to make a handle to a spawned object."""

    key: str
    name: str
    view: str | None  # Its layout, unless that is the world's own.
    methods: bytes  # Pickled, since the coordinator does not load their types.
    kind: SpawnKind


@dataclass
class Registry:
    """The coordinator has one. Each caller keeps a copy of its own entries, in case the coordinator dies."""

    recipes: dict[str, Recipe] = field(default_factory=dict)  # By key, in the order of spawning.
    published: dict[str, Published] = field(default_factory=dict)

    def forget(self, key: str) -> None:
        """Drop a recipe, but keep it for as long as a later one needs its object as an argument."""
        if key in self.recipes:
            self.recipes[key].dropped = True
        needed: set[str] = set()
        for other, recipe in reversed(list(self.recipes.items())):
            if recipe.dropped and other not in needed:
                del self.recipes[other]
            else:
                needed |= recipe.needs
