"""What a coordinator knows of its world, apart from the processes. A snapshot store has a copy."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raypar.coordinator.state.ledger import Ledger
from raypar.errors import RankDied, RayparError, StateLost
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Task
from raypar.protocol.leases import Event
from raypar.protocol.refs import Ref
from raypar.protocol.registry import Registry
from raypar.protocol.state import Stuck
from raypar.util.messages import headline

MOST_EVENTS = 1000

log = logging.getLogger(__name__)


class Owner(NamedTuple):
    """The process that started the coordinator.

    A snapshot store is sent this once, apart from the record. Each time a process unpickles a ref that is not ready,
    Ray opens a request to the ref's owner, which takes about 12 KiB at both ends for as long as the ref stays so.
    """

    refs: Sequence[Ref[None]]  # See `Coordinator.start`.
    is_launcher: bool  # Whether it is the process that launched the world.


@dataclass
class WorldRecord:
    """All that a coordinator needs, beside the `Owner`, to go on where a dead one stopped."""

    layout: Geometry
    wanted: Geometry  # The layout that a shrunken world grows back to.
    registry: Registry
    seed: int = 0
    ledger: Ledger = field(default_factory=Ledger)
    links: dict[str, Sequence[Task]] = field(default_factory=dict)  # By name: the call that joins each.
    gone: dict[str, RayparError] = field(default_factory=dict)  # By key: why an object can no longer be called.
    unfit: set[Geometry] = field(default_factory=set)  # Smaller layouts under which the objects could not be built.
    events: list[Event] = field(default_factory=list)

    def note(self, kind: Literal["death", "replacement", "resize", "restart"], ranks: Sequence[int], text: str) -> None:
        """Log an event, and keep it for `world.events`."""
        log.warning("%s: %s", kind.capitalize(), text)
        self.events.append(Event(time.time(), kind, tuple(ranks), text))
        del self.events[:-MOST_EVENTS]

    def forget(self, key: str) -> None:
        """Drop all that is known of a spawned object."""
        self.registry.forget(key)
        self.gone = {key: why for key, why in self.gone.items() if key in self.registry.recipes}
        if not any(recipe.stateful for recipe in self.registry.recipes.values()):
            self.ledger.start_from(None)  # So that an object that cannot be restored can still be dropped.

    def lose_state(self, why: str) -> None:
        """Declare all stateful objects lost."""
        for key, recipe in self.registry.recipes.items():
            if recipe.stateful:
                self._lose(key, f"Nothing is left to restore {recipe.name} from: {why}.", why, "")
        self.ledger.start_from(None)

    def give_up(self, stuck: Stuck, why: str) -> bool:
        """Declare lost the objects that cannot be restored, and those that were built from them.

        Returns whether any is new.
        """
        recipes = self.ledger.snapshot.recipes if self.ledger.snapshot else {}
        lost = stuck.objects & recipes.keys() - self.ledger.lost
        for key, recipe in recipes.items():
            if key in lost or recipe.needs & lost:
                lost |= {key}
                self._lose(
                    key, f"{recipe.name} could not be restored. In {stuck.where}: {why.rstrip('.')}.", why, stuck.where
                )
        self.ledger.lost |= lost
        return bool(lost)

    def lose_unmarked(self, why: RayparError) -> None:
        """Declare lost the objects that are not stateful, as their worker group ends."""
        for key, recipe in self.registry.recipes.items():
            if not recipe.stateful:
                message = (
                    f"{recipe.name} is gone, since it is not marked @raypar.stateful. Spawn it again. "
                    f"It was lost to this: {headline(why)}"
                )
                self.gone.setdefault(key, RankDied(message, **vars(why)))

    def recall_unmarked(self) -> None:
        """Prepare for a restart, which builds again the unmarked objects that fit the layout, and none of the links."""
        self.links.clear()
        for key, recipe in self.registry.recipes.items():
            is_lost = isinstance(self.gone.get(key), StateLost)
            if not recipe.stateful and not is_lost and (recipe.portable or recipe.world_layout == self.layout):
                self.gone.pop(key, None)

    def _lose(self, key: str, message: str, why: str, where: str) -> None:
        log.error("%s", message)
        advice = "Spawn it again, and load a checkpoint."
        self.gone.setdefault(key, StateLost(f"{message} {advice}", node="", reason=why, call=where))
