"""What a world knows of its spawned objects, so that a restart can bring them back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypar.protocol.calls import Task


@dataclass
class Recipe:
    """How to build a spawned object again."""

    name: str
    tasks: Sequence[Task]
    needs: frozenset[str]  # The keys of the objects among its arguments.
    dropped: bool = False


class Published(NamedTuple):
    """How to make a handle to a spawned object."""

    key: str
    name: str
    layout: str
    methods: bytes  # Pickled, since the coordinator does not load their types.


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
        for each, recipe in reversed(list(self.recipes.items())):
            if recipe.dropped and each not in needed:
                del self.recipes[each]
            else:
                needed |= recipe.needs
