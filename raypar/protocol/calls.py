"""Between a caller and the workers: a task for each rank, and its reply."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raypar.protocol.payloads import AnyPayload
from raypar.rank.marks import StatefulMark


class CallId(NamedTuple):
    lease: int
    number: int  # Counts from 1 within the lease.


class Method(NamedTuple):
    """A method of a spawned object, as the function of a task."""

    key: str  # Of a spawned object.
    name: str


# Bytes are a pickled function that cannot change. None means that it is pickled with the arguments.
Function = Method | bytes | None


class Run(NamedTuple):
    """Call a function, and reply with its result."""

    function: Function


class Spawn(NamedTuple):
    """Call a function, keep its result under `key`, and reply with that object's methods."""

    function: Function
    key: str


class StartStream(NamedTuple):
    """Call a generator function, keep the generator under `key`, and reply with its first step."""

    function: Function
    key: str


class StepStream(NamedTuple):
    """Advance a kept generator, and reply with its next value."""

    key: str


class Drop(NamedTuple):
    """Let go of an object or a stream."""

    key: str
    more_follow: bool = False  # Then the garbage collection is left to a later drop.


class SetTracing(NamedTuple):
    """Reply with the spans traced so far, and start anew or stop."""

    on: bool


@dataclass(frozen=True)
class TakeSnapshot:
    """Store the stateful objects' state, and reply with this rank's `Part`. The coordinator has the plan."""


@dataclass(frozen=True)
class Restore:
    """Bring the stateful objects back to what the last committed call left, and reply whether that is so in every bit."""


Upkeep = TakeSnapshot | Restore  # The holder of a lease makes such a call before any other, when it is told to.
Action = Run | Spawn | StartStream | StepStream | Drop | SetTracing | Upkeep | None  # With None a rank sits it out.


class Access(enum.IntEnum):
    """What a call may do to the state of stateful objects."""

    NONE = 0
    READ = 1
    WRITE = 2


class Recut(NamedTuple):
    """An argument that was split under another layout. Each rank joins the shares, and cuts its own."""

    shares: Sequence[AnyPayload]
    parameter: str
    columns: frozenset[str]  # The paths of the leaves that have the rows.


Argument = AnyPayload | Recut


class Task(NamedTuple):
    """One rank's part of a call."""

    name: str
    layout: str
    action: Action
    # Empty, or a payload of (function, args, kwargs) and then one for each per-rank value among those.
    arguments: Sequence[Argument] = ()
    wants_result: bool = False
    store_result: bool = False  # A large result is to go to Ray's object store.
    access: Access = Access.NONE


class Outcome(enum.StrEnum):
    """How a call has ended on one rank."""

    RETURNED = "returned"
    STORED = "stored"  # The result is in Ray's object store.
    EXHAUSTED = "exhausted"  # The stream has ended.
    UNSENDABLE = "unsendable"  # The result cannot be pickled.
    FAILED = "failed"  # The coordinator finds out why.
    REFUSED = "refused"  # The lease was over, so the call did not start.


Output = Sequence[tuple[int, bytes]]  # What a rank has written since it was last asked, by file descriptor.
REPORT = -1  # In a descriptor's place: the bytes are one `raypar.report`, as JSON.


class Change(NamedTuple):
    """Says that a call has changed what must outlive the rank. It counts only once its caller has committed it."""

    rng_state: bytes = b""  # The generators and modes, if a call that is not to be replayed has changed them.
    used_link: bool = False
    spawned: StatefulMark | None = None
    digests: bytes = b""  # Of the state that it has left, for a replay to reach.
    rng_state_before: bytes = b""  # As it began, if its replay is not to depend on that of the call before.
    is_replayable: bool = True  # Otherwise a snapshot must follow, as after a load.
    awaits_backward: bool = False  # The state holds a graph of autograd's, which no snapshot could.


class Reply(NamedTuple):
    """One rank's answer to its task."""

    outcome: Outcome
    result: AnyPayload | None = None
    balance: int = 0  # The flight recorder's checksum.
    output: Output = ()
    problem: str = ""  # Why the result is unsendable.
    change: Change | None = None


class RayReply(NamedTuple):
    """A reply as the result of an actor call. It says which call it answers, if any."""

    call: CallId | None
    reply: Reply


class Span(NamedTuple):
    """A call or a collective in a trace."""

    track: str
    name: str
    start: float  # By the node's wall clock.
    end: float
    detail: str
    operation: Hashable = None  # Equal on all sides of one collective or message.


class RunsCalls(Protocol):
    """A worker, as callers see it. Each method returns two objects: a reply, and its result if that is `STORED`."""

    def execute(self, call: CallId, task: Task) -> tuple[RayReply, Any]: ...

    def serve(self, lease: int, connection: int) -> tuple[RayReply, Any]: ...
