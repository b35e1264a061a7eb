"""How the state of stateful objects gets from the ranks to the coordinator and the snapshot stores, and back.

That state is a snapshot, which the snapshot stores hold, and the log of the calls that have been committed since.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Access, CallId, Task, Upkeep
from raypar.protocol.refs import Actor
from raypar.protocol.registry import Recipe

MEMORY_SHARE = 0.8  # Of what Ray counts as a node's memory, snapshots may take so much.


class Stuck(NamedTuple):
    """Where a restore has failed."""

    objects: frozenset[str]
    where: str


class Position(NamedTuple):
    """Where a rank stands, as a lease begins."""

    changed_in: CallId | None = None  # The latest call that may have changed its state.
    keys: frozenset[str] = frozenset()  # Of the objects that it has.
    links: frozenset[str] = frozenset()  # Those that it has joined, or has tried to join again.
    updates: int = 0  # Of weights, such as optimizers' steps, in the latest call that failed.
    stuck: Stuck | None = None


class LogEntry(NamedTuple):
    """A call in the log."""

    call: CallId
    caller: str
    access: Access
    objects: frozenset[str]
    tasks: Sequence[Task] = ()  # By rank. Empty if it is not to be replayed, or cannot be.
    portable: Task | None = None  # The task for any rank of any layout.
    rng_state: Mapping[int, bytes] = {}  # By rank: the generators and modes that it left.
    stream: str | None = None  # The key of the stream that it starts, advances or closes.
    seconds: float = 0.0
    size: int = 0  # Bytes.
    spawned: tuple[str, Recipe] | None = None
    digests: Mapping[int, bytes] = {}  # By rank, as the next two are. See `Change`.
    rng_state_before: Mapping[int, bytes] = {}
    awaits_backward: bool = False


class Verdict(enum.Enum):
    """Whether a call that has changed state counts."""

    ACCEPTED = enum.auto()
    PENDING = enum.auto()  # It counts once a snapshot has been taken.
    REFUSED = enum.auto()  # The ranks have been restored to the state before it, or will be.


class Receipt(NamedTuple):
    """The answer to a commit."""

    verdict: Verdict
    upkeep: Upkeep | None = None  # The call to make next.


class SnapshotPart(NamedTuple):
    """One rank's part of a snapshot."""

    contents: str  # The id of the chunk that says what is in the others.
    chunks: Mapping[str, int]  # The sizes of all, by their ids.
    nodes: tuple[str, ...]  # Each of these nodes' snapshot stores has them all.
    keys: frozenset[str]  # Of its objects.
    seconds: float  # How long the next snapshot may be expected to take.
    footprint: float  # The share of its GPU that the rank needs.
    target: Geometry | None  # As in the plan.
    refusal: str | None = None  # Why the state cannot be mapped to that.


class StoresChunks(Protocol):
    """A snapshot store, as the workers on its node see it. It gives them paths at which to open its chunks."""

    async def allocate(self, sizes: Mapping[str, int]) -> dict[str, str]: ...

    async def seal(self, names: Collection[str]) -> None: ...

    async def fetch(self, name: str, size: int, source: Actor[Any]) -> str: ...


class SnapshotPlan(NamedTuple):
    """What one rank is to store, and where."""

    keys: Collection[str]
    node: str
    snapshot_store: Actor[StoresChunks]  # That node's.
    room: int  # This rank's share of the memory there, in bytes.
    portable: bool  # Describe the state without reference to the layout, too.
    target: Geometry | None  # Find out whether it can be mapped to this layout.


class PartSource(NamedTuple):
    """Where to read a `SnapshotPart`."""

    contents: str
    size: int  # Of that chunk.
    snapshot_store: Actor[StoresChunks]


class ReplayStep(NamedTuple):
    """One rank's part of an `LogEntry`."""

    task: Task | None
    objects: frozenset[str]
    rng_state_before: bytes
    rng_state: bytes
    digests: bytes


class RestorePlan(NamedTuple):
    """What one rank is to do in a restore."""

    links: Mapping[str, Task]  # By name: the call that joins each again.
    objects: Mapping[str, Task | None]  # In the order of spawning, each with its constructor's task if that is to run.
    arguments: Collection[str]  # The objects that those constructors take.
    layout: Geometry  # The snapshot's.
    sources: Mapping[int, PartSource]  # By rank there: those of this rank's replicas, or all if the layout has changed.
    steps: Sequence[ReplayStep]
    drop: Collection[str]  # The objects that are built only as arguments of others.
    home: Actor[StoresChunks] | None = None  # The snapshot store on this rank's node.


class PlansUpkeep(Protocol):
    """The coordinator, as workers see it during `Upkeep`. `modules` are those that a spare is to import."""

    async def plan_snapshot(self, group: int, rank: int, modules: Sequence[str]) -> SnapshotPlan: ...

    async def plan_restore(self, group: int, rank: int) -> RestorePlan: ...
