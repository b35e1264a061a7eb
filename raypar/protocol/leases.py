"""Between callers and the coordinator.

The coordinator gives one caller at a time the *lease*. That caller numbers its calls, sends each straight to every
rank, and starts the next only when all have replied. A failure, or another caller's wish to call, ends the lease.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from raypar.errors import RayparError
from raypar.ipc.sockets import Address
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import Output, RunsCalls, Upkeep
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor
from raypar.protocol.startup import RankInfo

NAMESPACE = "raypar"  # In this Ray namespace, each coordinator has its world's name.

T = TypeVar("T")


@dataclass(frozen=True)
class Result(Generic[T]):
    """What a request returned or raised. Ray would wrap a raised error in a class of its own."""

    outcome: T | RayparError

    def get(self) -> T:
        if isinstance(self.outcome, RayparError):
            raise self.outcome
        return self.outcome


class Lease(NamedTuple):
    """The right to make calls, with all that is needed to reach the ranks."""

    id: int
    workers: Sequence[Actor[RunsCalls]]
    infos: Sequence[RankInfo]
    endpoints: Sequence[Address | None]
    secret: bytes
    layout: Geometry
    warning: str = ""  # About an earlier, cancelled call.
    upkeep: Upkeep | None = None
    gone: Mapping[str, RayparError] = {}  # By key: why an object can no longer be called.


@dataclass
class CallReport:
    """What the coordinator knows of a call."""

    root_cause: RayparError | None = None  # If it has failed. It has then been stopped on every rank.
    finished: bool = False
    refused: bool = False  # Its lease ended before it, so no rank has started it or will.
    warning: str | None = None
    stopped: bool = False  # Some rank is held in the debugger.
    output: Mapping[int, Output] = field(default_factory=dict)
    output_due: Collection[int] = ()  # Ranks of which more output is on its way to the coordinator.
    replaced_for: float = 0.0  # How long ago a restart ended the processes that the call was sent to.


class Status(enum.StrEnum):
    """A world's state, as users see it."""

    STARTING = "starting"
    READY = "ready"
    RECOVERING = "recovering"  # A call failed, and some rank has yet to leave it.
    HEALING = "healing"  # Ranks are being replaced.
    RESIZING = "resizing"
    BROKEN = "broken"  # Until restart().
    CLOSED = "closed"


@dataclass(frozen=True)
class Event:
    """Something that happened to a world's `ranks`, with a `description`, at a `time` as from `time.time()`.

    Its `kind` is "death", "replacement", "resize" or "restart". The coordinator's death has no ranks.
    """

    time: float
    kind: Literal["death", "replacement", "resize", "restart"]
    ranks: tuple[int, ...]
    description: str

    def __str__(self) -> str:
        return f"{time.strftime('%H:%M:%S', time.localtime(self.time))} {self.kind}: {self.description}"


class Summary(NamedTuple):
    """What a coordinator says of its world."""

    options: LaunchOptions
    status: Status
    ranks: list[RankInfo]
    since: float
    problem: str
    events: Sequence[Event]
    spares: int
