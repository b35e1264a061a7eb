"""Between the coordinator and the workers: heartbeats, and commands with their answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from raypar.comm.records import Traffic
from raypar.comm.usage import Times
from raypar.layout.geometry import Geometry
from raypar.protocol.calls import CallId, Output
from raypar.protocol.state import Position

KEEPALIVE_SECONDS = 1.0  # A rank that is in a call repeats an unchanged heartbeat this often.

A = TypeVar("A")


class Heartbeat(NamedTuple):
    """A rank at one moment, in a few numbers. It sends these by itself once a call has taken a while."""

    call: CallId | None = None  # Its latest.
    running: bool = False
    failed: bool = False
    balance: int = 0  # The flight recorder's checksum, once the call has returned.
    stalled_for: float = 0.0  # How long it has been waiting for peers with no operation starting or ending.
    overdue: bool = False  # An operation has been open for long enough to deserve a warning or a timeout.
    has_output: bool = False
    stopped: bool = False  # It is held in the debugger.

    def has_left(self, call: CallId) -> bool:
        return self.call == call and not self.running


class Failure(NamedTuple):
    """An exception that ended a call on one rank."""

    at: float
    own: bool  # As opposed to caused by raypar's stopping the rank.
    summary: str
    traceback: str
    exception: tuple[bytes, str] | None
    link_mismatch: bool = False


@dataclass
class RecorderDump:
    """A rank at one moment, with its flight recorder."""

    call: CallId | None  # Its latest.
    running: bool
    layout: Geometry  # That of the world that made the call.
    failure: Failure | None = None
    traffic: Traffic = field(default_factory=Traffic)
    waits_on_futures: bool = False  # Its main thread is where torch waits for futures.
    cpu_time: float = 0.0  # Of its main thread, if that waits on futures.
    has_helpers: bool = False  # Other threads of the user's may communicate for it.
    group_count: int = 0  # Torch's count of process groups, by which it names new ones.
    link_wait: tuple[str, float] | None = None  # What it waits in for another world, and for how long.
    link_cut_short: bool = False  # An NCCL operation with another world has not ended.
    used_link: bool = False  # In its latest call.
    communicators: int = 0  # NCCL communicators that have yet to be aborted.
    stopped: bool = False  # It is held in the debugger.


class Vitals(NamedTuple):
    """A rank's state and memory, for `raypar status` and pictures."""

    state: str  # "idle", "busy", "stopped", "silent" or "dead".
    memory: int = 0  # Bytes.
    idle_for: float | None = None  # Seconds since its latest call, if it has had one.


@dataclass(frozen=True)
class Command(Generic[A]):
    """Something for a worker to do. `A` is the type of its answer."""

    with_output: bool = field(default=False, kw_only=True)  # The answer is to bring the rank's new output.


@dataclass(frozen=True)
class Ping(Command[Heartbeat]):
    """Answer with a heartbeat."""


@dataclass(frozen=True)
class Dump(Command[RecorderDump]):
    """Answer with the whole flight recorder."""


@dataclass(frozen=True)
class GetStack(Command[str]):
    """Answer with the main thread's Python stack."""


@dataclass(frozen=True)
class GetVitals(Command[Vitals]):
    """Answer with the rank's state and memory."""


@dataclass(frozen=True)
class GetTimes(Command[Sequence[Times]]):
    """Sum up, in `periods` parts, the `seconds` that ended so long `ago`. So the nodes' clocks need not agree."""

    seconds: float
    ago: float
    periods: int


@dataclass(frozen=True)
class OpenLease(Command[Position]):
    """Accept the calls of this lease only. If the epoch has been aborted, begin a new one."""

    lease: int
    group_count: int
    last_failed: CallId | None = None  # The latest call that failed or was cancelled, though perhaps not on this rank.


@dataclass(frozen=True)
class MarkTorn(Command[None]):
    """As the next call begins, mark the weights that the failed one has torn."""

    why: str  # What has torn all its updates, if anything.
    has_garbage: bool  # Its NCCL operations were cut short.


@dataclass(frozen=True)
class IsSaving(Command[bool]):
    """Whether a thread is still writing a checkpoint."""


@dataclass(frozen=True)
class FinishSave(Command[str]):
    """Once no rank is saving. The answer is why the checkpoint is not whole, if it is not."""


@dataclass(frozen=True)
class Pause(Command[Heartbeat]):
    """Start no call until the next `Limit`, `Abort` or `OpenLease`."""


@dataclass(frozen=True)
class Limit(Command[None]):
    """Refuse this lease's calls after the one with this number."""

    last: int


@dataclass(frozen=True)
class Abort(Command[RecorderDump]):
    """End the lease, wake every collective, interrupt the call, and wait up to `seconds` for it to end."""

    seconds: float
    communicators: bool = False  # Abort NCCL too. That is safe only once all ranks have had an `Abort` without it.


@dataclass(frozen=True)
class Terminate(Command[None]):
    """Send SIGTERM to the running script."""


@dataclass(frozen=True)
class Leave(Command[None]):
    """Take no more calls or commands from this worker group. The process stays, for a later one."""


@dataclass(frozen=True)
class Exit(Command[None]):
    """Do what Python does as it exits, for up to `seconds`. The process is killed next."""

    seconds: float


class CommandAnswer(NamedTuple):
    """A worker's answer to one command."""

    number: int  # Of the command.
    value: Any = None
    output: Output = ()
    problem: str = ""  # If set, the command raised, and the rank cannot go on.


class GivesCommands(Protocol):
    """The coordinator, as workers see it. `group` is the id of their worker group."""

    async def next_command(self, group: int, rank: int, answer: CommandAnswer | None) -> tuple[int, Command[Any]]: ...

    async def heartbeat(self, group: int, rank: int, heartbeat: Heartbeat) -> None: ...
