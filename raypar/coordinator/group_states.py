"""The states of a worker group, and the steps between them, as pure functions.

    Idle -> Leased -> Revoking -> Idle              another caller wants the lease
    Leased or Revoking -> Aborting -> Idle          a call failed, or was cancelled
    Aborting -> Recovering -> Idle                  some rank is slow to leave that call
    any -> Broken                                   a rank is lost; only a new worker group ends this

The supervisor awaits workers between steps, and meanwhile a rank may die or a call be cancelled. So a step that no
longer applies leaves the state as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from raypar.errors import RayparError
from raypar.protocol.calls import CallId
from raypar.protocol.commands import RecorderDump
from raypar.protocol.leases import Status
from raypar.util.messages import headline, name_ranks


@dataclass(frozen=True)
class Idle:
    """No rank runs a call, and nobody may start one."""

    group_count: int = 0  # After an abort, the count of torch's process groups that all ranks are to go on from.
    warning: str = ""  # For the next holder: what a cancelled call left that cannot be trusted.


@dataclass(frozen=True)
class Leased:
    """One caller may make calls."""

    lease: int
    holder: str
    calls: int  # The holder gets at least this many, unless it is too slow to make them.
    granted_at: float


@dataclass(frozen=True)
class Revoking:
    """The ranks refuse new calls, and finish the `last` that any had started. Its number is 0 if there was none."""

    last: CallId


@dataclass(frozen=True)
class Aborting:
    """The running call is being stopped on every rank."""


@dataclass(frozen=True)
class Recovering:
    """The call has been aborted, but some ranks have yet to leave it."""

    left: frozenset[int]  # The ranks that have yet to leave the aborted call.
    then: Idle


@dataclass(frozen=True)
class Broken:
    """A rank is lost, and every call raises `error`."""

    error: RayparError


GroupState = Idle | Leased | Revoking | Aborting | Recovering | Broken


def may_run(state: GroupState, call: CallId) -> bool:
    """Whether ranks may be running this call, or may yet start it."""
    match state:
        case Leased(lease):
            return call.lease == lease
        case Revoking(last):
            return call.lease == last.lease and call.number <= last.number
    return False


def on_revoke(state: GroupState, last: CallId) -> GroupState:
    """Another caller wants the lease, and `last` is the last call that any rank has started."""
    return Revoking(last) if isinstance(state, Leased) and state.lease == last.lease else state


def on_last_call_ended(state: GroupState) -> GroupState:
    return Idle() if isinstance(state, Revoking) else state


def on_abort(state: GroupState) -> GroupState:
    return state if isinstance(state, Broken) else Aborting()


def on_abort_answers(
    state: GroupState, ranks: Collection[int], answers: Mapping[int, RecorderDump], warning: str = ""
) -> GroupState:
    """Go on to `Idle` once all ranks have left the aborted call, and otherwise to `Recovering`.

    `ranks` are all of the group's. `answers` are to the abort, or to a repeat of it.
    """
    if isinstance(state, Aborting):
        state = Recovering(frozenset(ranks), Idle(warning=warning))
    if not isinstance(state, Recovering):
        return state
    stopped = {rank: answer for rank, answer in answers.items() if not answer.running and not answer.communicators}
    group_count = max([state.then.group_count, *(dump.group_count for dump in stopped.values())])
    then = replace(state.then, group_count=group_count)
    left = state.left - stopped.keys()
    return Recovering(frozenset(left), then) if left else then


def on_loss(state: GroupState, error: RayparError, outranks: bool = False) -> GroupState:
    """A rank has been lost. The first error stands, unless a later one `outranks` it by being nearer to the root cause."""
    return state if isinstance(state, Broken) and not outranks else Broken(error)


def status_of(state: GroupState) -> Status:
    """Return the status that users see for a state."""
    match state:
        case Aborting() | Recovering():
            return Status.RECOVERING
        case Broken():
            return Status.BROKEN
    return Status.READY


def describe(state: GroupState) -> str:
    """Describe a state for the log."""
    match state:
        case Leased(lease, holder):
            return f"leased to caller {holder} (lease {lease})"
        case Revoking(last):
            return f"revoking lease {last.lease} after its call {last.number}"
        case Recovering(left):
            return f"recovering, with {name_ranks(sorted(left))} still in the call"
        case Broken(error):
            return f"broken: {headline(error)}"
    return type(state).__name__.lower()
