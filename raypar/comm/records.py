"""What a rank remembers of its collectives, in a form that the coordinator can compare without torch."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypar.util.messages import rank_list

ABORT_SECONDS = 30.0  # For NCCL's abort. It takes under a second, once the GPU has run what was queued.
BALANCE_MODULUS = 2**64
STOPPED = "the call failed on another rank, or was cancelled"

Splits = tuple[Sequence[int], Sequence[int]] | None  # Elements sent to, and expected from, each member.


class Aborted(RuntimeError):
    """A collective was cut short by a failure elsewhere. Never the first cause."""


class GroupInfo(NamedTuple):
    """What identifies a process group, on its ranks and in the coordinator."""

    key: str  # The same on all members, and different for every other group.
    label: str
    members: Sequence[int]


class Lane(NamedTuple):
    """Operations that pair up in order: a group's collectives, or its messages from one rank to another."""

    key: str
    source: int | None = None
    target: int | None = None
    tag: int | None = None


@dataclass(slots=True, eq=False)
class OpRecord:
    """One collective, send or receive."""

    group: GroupInfo
    lane: Lane
    op: str
    signature: str  # Must be equal on all sides.
    timeout: float
    splits: Splits = None
    mark: int = 0  # The signature's digest.
    call: Hashable = None
    seq: int = 0  # Counts from 1 in its lane, within one call.
    file: str = ""
    line: int = 0
    started: float = 0.0
    waited: bool = False  # The program, or its CUDA stream, cannot go on until this ends.
    waited_at: float = 0.0  # Since when, if that began after it was issued.
    has_future: bool = False
    on_device: bool = False
    in_graph: bool = False  # It is part of a CUDA graph's replay.
    side_thread: bool = False

    def begin_waiting(self) -> None:
        """Note that the program now depends on this operation."""
        if not self.waited:
            self.waited_at = time.monotonic()
            self.waited = True

    @property
    def waiting_since(self) -> float:
        return self.waited_at or self.started

    @property
    def can_block_program(self) -> bool:
        """Whether a wait for it stops the program itself, and not only a CUDA stream or a side thread."""
        return not (self.on_device or self.side_thread)

    @property
    def is_message(self) -> bool:
        return self.lane.target is not None

    def partners(self, rank: int) -> list[int]:
        """The other ranks that take part. For a receive from any source, those that could."""
        ends = (self.lane.source, self.lane.target)
        everyone = self.group.members if None in ends else ends
        return [member for member in everyone if member is not None and member != rank]

    def __str__(self) -> str:
        what = self.signature
        if self.is_message:
            source = "any rank" if self.lane.source is None else f"rank {self.lane.source}"
            way = f"to rank {self.lane.target}" if self.op == "send" else f"from {source}"
            what = f"{self.op}({what}, {way}{f', tag {self.lane.tag}' if self.lane.tag else ''})"
        elif self.splits:
            what += f" sending {list(self.splits[0])} and expecting {list(self.splits[1])}"
        return f"{what} on {self.group.label} group {rank_list(self.group.members)} at {self.file}:{self.line}"


@dataclass(slots=True)
class LaneTally:
    """All that a rank did in one lane during one call."""

    last: OpRecord
    seed: int  # Stands for the lane in checksums.
    weight: int  # What this rank's marks are multiplied by, so that all sides' add up to zero.
    count: int = 0
    digest: int = 0
    side_thread: bool = False


@dataclass(slots=True)
class Traffic:
    """A rank's collectives at one moment."""

    now: float = 0.0
    tallies: dict[Lane, LaneTally] = field(default_factory=dict)
    recent: list[OpRecord] = field(default_factory=list)
    pending: list[OpRecord] = field(default_factory=list)  # Oldest first.


@functools.lru_cache(maxsize=4096)
def digest(text: str) -> int:
    """Hash a text to 64 bits, alike in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
