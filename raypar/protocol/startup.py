"""Between the coordinator and the workers, while a world starts."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raypar.ipc.sockets import Address
from raypar.layout.grid import Coords

# On this signal a worker writes its stacks to its `stack_file`, even while native code holds the GIL.
DUMP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR1


class Location(NamedTuple):
    """Where Ray put a worker."""

    node_id: str
    address: str
    pid: int
    born: float  # Tells the process from a later one with the same pid.
    gpu_ids: tuple[str, ...]
    files: str  # The common start of its output files' paths.

    @property
    def output_files(self) -> dict[int, str]:
        """By the descriptor that writes to each."""
        return {1: f"{self.files}.out", 2: f"{self.files}.err"}

    @property
    def stack_file(self) -> str:
        return f"{self.files}.stack"


class Assignment(NamedTuple):
    """What the coordinator broadcasts to one rank."""

    rank: int
    neighbours: tuple[int, ...]  # The ranks of its node, itself included.
    node_rank: int
    visible_gpus: tuple[str, ...]
    threads: int
    partition: Mapping[str, Sequence[int]]  # Its own group along each axis.

    @property
    def local_rank(self) -> int:
        return self.neighbours.index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self.neighbours)


class Setting(NamedTuple):
    """What the coordinator broadcasts to all ranks alike."""

    device: str
    nodes: int
    store: tuple[str, int]
    secret: bytes  # Between ranks.
    call_secret: bytes  # A caller's half, and then a rank's half.
    seed: int


class Joined(NamedTuple):
    """A worker's answer once it has become a rank."""

    device: str
    endpoint: Address | None  # Where callers can connect, unless all calls go through Ray.


@dataclass(frozen=True)
class RankInfo:
    """One rank of a world, as seen from outside. `node` is the address of the node whose Ray id is `node_id`."""

    rank: int
    coords: Coords
    node: str
    device: str
    pid: int
    node_id: str
