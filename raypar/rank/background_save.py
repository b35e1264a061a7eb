"""The checkpoint that a thread of this rank may still be writing. A world waits for it before it ends its ranks."""

from __future__ import annotations

from typing import Protocol

from raypar.rank.state import on_leaving


class BackgroundSave(Protocol):
    """What a worker needs to know of a checkpoint that is being written in the background."""

    def done(self) -> bool: ...

    def _problem_alone(self) -> str | None:
        """Why it has failed, if it has, once all ranks are `done`. It needs no other rank."""


saves: list[BackgroundSave] = []  # At most one: that whose outcome no call has asked for yet.
on_leaving(saves.clear)
