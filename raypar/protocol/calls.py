"""What callers, the coordinator and ranks say to each other.

The coordinator gives one caller at a time the *turn*. That caller numbers its calls, sends each straight to every
rank, and starts the next only when all have replied. A failure, or another caller's wish to call, ends the turn.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypar.comm.records import Traffic
from raypar.errors import RayparError
from raypar.ipc.sockets import Address
from raypar.layout.geometry import Geometry
from raypar.layout.grid import Coords

NAMESPACE = "raypar"
made = tuple.__new__  # `made(Reply, fields)` is `Reply(*fields)`, without a call in Python.


class State(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"
    RECOVERING = "recovering"  # A call failed, and some rank has yet to leave it.
    BROKEN = "broken"  # Until restart().
    CLOSED = "closed"


class Ticket(NamedTuple):
    turn: int
    number: int  # From 1.


PlainTicket = tuple[int, int]  # A rank does without the names: it pays for them on every call.


class Verb:
    """Plain strings, like the outcomes: an enum costs microseconds to pickle."""

    CALL = "call"  # Reply with the result.
    SPAWN = "spawn"  # Keep the result, and reply with its methods.
    STREAM = "stream"  # Keep the resulting generator, and reply with its first step.
    STEP = "step"
    DROP = "drop"
    NOTHING = "nothing"
    START_TRACE = "start trace"
    END_TRACE = "end trace"


class Task(NamedTuple):
    """One rank's part of a call. Parcels may be in any of the forms in `parcels`."""

    verb: str
    layout: str
    target: str | None = None  # The kept object whose method to call, or to step or drop.
    keep_as: str | None = None
    name: str = ""
    wants_result: bool = False
    store_result: bool = False  # Leave a large result in Ray's object store.
    function: str | bytes | None = None  # A method's name, or a pickled function that cannot change. Else in `common`.
    common: Any = None  # A parcel of (function, args, kwargs), if there are any.
    own: Sequence[Any] = ()  # A parcel for each of this rank's per-rank values.


Head = tuple[str, str, str | None, str | None, str, bool, bool, str | bytes | None]  # A task, less its arguments.


class Outcome:
    RETURNED = "returned"
    STORED = "stored"  # The value is an object ref.
    EXHAUSTED = "exhausted"  # The stream has ended.
    UNSENDABLE = "unsendable"  # The result cannot be pickled.
    FAILED = "failed"
    REFUSED = "refused"  # The turn was over, and the call did not start.


Output = Sequence[tuple[int, bytes]]  # What was written since the last report, by file descriptor.


class Reply(NamedTuple):
    outcome: str
    value: Any = None
    balance: int = 0
    output: Output = ()


PlainReply = tuple[str, Any, int, Output]


class Failure(NamedTuple):
    at: float
    own: bool  # As opposed to caused by raypar's stopping the rank.
    summary: str
    traceback: str
    exception: tuple[bytes, str] | None
    link_mismatch: bool = False


@dataclass
class Snapshot:
    """A rank at one moment."""

    ticket: Ticket | None  # Its latest call.
    running: bool
    layout: Geometry  # That of the world that made the call.
    failure: Failure | None = None
    traffic: Traffic = field(default_factory=Traffic)
    output: Output = ()
    stack: str = ""
    waits_on_futures: bool = False  # Its main thread is where torch waits for futures.
    cpu_time: float = 0.0
    has_helpers: bool = False  # Other threads of the user's may communicate for it.
    group_count: int = 0
    link_wait: tuple[str, float] | None = None  # What it waits in for another world, and for how long.
    link_cut_short: bool = False  # An NCCL operation with another world has not ended.
    communicators: int = 0  # NCCL communicators that have yet to be aborted.


class Vitals(NamedTuple):
    state: str  # "idle", "busy", "silent" or "dead".
    memory: int = 0  # Bytes.


class Location(NamedTuple):
    """Where Ray put a rank actor."""

    node_id: str
    address: str
    pid: int
    born: float  # Tells the process from a later one with the same pid.
    gpu_ids: tuple[str, ...]
    files: str  # The common start of its output files' paths.


class Assignment(NamedTuple):
    """What the coordinator broadcasts to one rank."""

    rank: int
    local_rank: int
    local_size: int
    node_rank: int
    visible_gpus: tuple[str, ...]
    threads: int
    partition: Mapping[str, Sequence[int]]  # Its own group along each axis.


class Setting(NamedTuple):
    """What the coordinator broadcasts to all ranks alike."""

    device: str
    nodes: int
    store: tuple[str, int]
    secret: bytes  # Between ranks.
    call_secret: bytes  # A caller's half, and a rank's half.
    seed: int


@dataclass(frozen=True)
class RankInfo:
    """One rank of a world, as seen from outside. `node` is the address of the node whose Ray id is `node_id`."""

    rank: int
    coords: Coords
    node: str
    device: str
    pid: int
    node_id: str


class Grant(NamedTuple):
    turn: int
    actors: Sequence[Any]
    infos: Sequence[RankInfo]
    doors: Sequence[Address | None]
    secret: bytes
    warning: str = ""  # About an earlier, cancelled call.


@dataclass
class Report:
    """The coordinator's look at a call."""

    verdict: RayparError | None = None
    finished: bool = False
    warning: str | None = None
    output: dict[int, Output] = field(default_factory=dict)
    more_output: Collection[int] = ()  # Ranks whose output may still be on its way.
    refused: bool = False  # Its turn ended before it, so no rank has started it or will.
    replaced_for: float = 0.0  # How long ago a restart ended the processes that the call was sent to.


@dataclass
class Recipe:
    """How to build a spawned object again."""

    name: str
    tasks: Sequence[Task]
    needs: frozenset[str]
    dropped: bool = False


def forget(recipes: dict[str, Recipe], key: str) -> None:
    """Drop a recipe, keeping it for as long as a later one needs its object as an argument."""
    if key in recipes:
        recipes[key].dropped = True
    needed: set[str] = set()
    for each, recipe in reversed(list(recipes.items())):
        if recipe.dropped and each not in needed:
            del recipes[each]
        else:
            needed |= recipe.needs
