"""What one process keeps for its rank, whichever layout a call sees it under."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Protocol

import torch

from raypar.comm.groups import Groups


class DeferredCheck(Protocol):
    """A test of values on a GPU, put off until the host has to wait for the device anyway."""

    values: torch.Tensor

    def run(self, on_host: torch.Tensor) -> None:
        """Raise if a copy of the `values` shows a fault."""


@dataclass
class Journal:
    """What raypar's own functions have read in the running call. Files change, so a replay must not read them again."""

    has_read: bool = False
    may_be_replayed: bool = False  # The call must then round alike in any process.
    extras: list[bytes] | None = None  # In a stateful object's constructor: what each `nn.load` has returned, pickled.
    known: list[bytes] | None = None  # The same from its first run, if a snapshot is about to overwrite what it loads.
    # In a constructor, by a model's name and revision: its commit on the hub. A constructor that runs again gets the same.
    commits: dict[tuple[str, str | None], str | None] | None = None


@dataclass(frozen=True)
class RankProcess:
    """What all the layouts of one process share. It is `Rank.process`, which is for raypar's own layers."""

    rank: int
    neighbours: Sequence[int]  # The ranks of its node, itself included.
    node_rank: int
    device: torch.device
    seed: int  # The same on all ranks.
    groups: Groups
    world_identity: str | None = None  # None without Ray.
    gpu_share: float = 1.0  # The part of its GPU that is reserved for it.
    deferred_checks: dict[Hashable, DeferredCheck] = field(default_factory=dict)  # `cuda_sync` runs them.
    # Torch's seeds that the program has not chosen: this process's first, and those that it took from its tp peers.
    own_seeds: set[int] = field(default_factory=lambda: {torch.initial_seed()})
    replay: Event = field(default_factory=Event)  # Set while earlier calls run again.
    journal: Journal = field(default_factory=Journal)

    @property
    def runs_ahead(self) -> bool:
        """Whether collectives are only queued, as on NCCL, so that reading a tensor would stall the host."""
        return self.groups.backend == "nccl"

    @property
    def is_unseeded(self) -> bool:
        """Whether the program has left torch's seed as it was."""
        return torch.initial_seed() in self.own_seeds

    @property
    def epoch(self) -> int | None:
        """A number that changes with each recovery from a failed call. None with torch's own groups."""
        return self.groups.fabric.epoch.number if self.groups.fabric else None

    @property
    def collectives_ended(self) -> int | None:
        """How many operations have ended in this epoch. None with torch's own groups."""
        return self.groups.fabric.epoch.recorder.ended if self.groups.fabric else None

    def raise_if_aborted(self) -> None:
        """Raise if this call's collectives have been cut short, since what they have returned is then garbage."""
        if self.groups.fabric is not None:
            self.groups.fabric.epoch.check()

    def narrowed(self, size: int, seed: int | None) -> RankProcess:
        """Return the same process in a world of only the first `size` ranks."""
        neighbours = [rank for rank in self.neighbours if rank < size]
        return replace(self, neighbours=neighbours, seed=self.seed if seed is None else seed)
