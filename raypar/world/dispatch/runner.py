"""Taking one call to every rank, and seeing it through. It carries out what `call_states` decides."""

from __future__ import annotations

import logging
import time
import uuid
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raypar.errors import RankError, RayparError, SlowRankWarning, unpickle_exception
from raypar.protocol.calls import CallId, Output, Reply, Task
from raypar.protocol.leases import Lease
from raypar.util.messages import headline
from raypar.util.sources import callers_stacklevel
from raypar.world.coordinator_client import CoordinatorClient, Tick, no_tick
from raypar.world.dispatch import call_states
from raypar.world.dispatch.call_states import Ended, Failed, Open, Refused, Replies, Running, Succeeded
from raypar.world.dispatch.channel import Channel, Unreachable
from raypar.world.display import console
from raypar.world.display.console import Console
from raypar.world.display.echo import Sink
from raypar.world.future import in_main_thread

SLICE_SECONDS = 0.02  # A wait for replies stops this often, to see whether the call has been cancelled.

log = logging.getLogger(__name__)


class NoLease(NamedTuple):
    """The runner must ask for a lease before its next call."""

    abandoned: CallId | None = None  # The last call, if this runner gave it up.
    contended: bool = False  # The last lease went to another caller.


class Holding(NamedTuple):
    """The runner has a lease, and no call is running."""

    channel: Channel
    calls: int  # Made under this lease so far.
    contended: bool = False


class Calling(NamedTuple):
    """A call has been sent, and has not ended."""

    channel: Channel
    call: CallId


class FinishedCall(NamedTuple):
    """A call that has succeeded on every rank."""

    call: CallId
    replies: list[Reply]  # By rank.
    sent_at: float


class CallRunner:
    """Sends calls, and follows each until it has ended.

    Keeps the lease between calls, so that a quick call that goes well never involves the coordinator.
    """

    def __init__(self, client: CoordinatorClient) -> None:
        self.name = uuid.uuid4().hex[:12]
        self._client = client
        self._state: NoLease | Holding | Calling = NoLease()
        self._unreachable = Unreachable()

    def lease(self, tick: Tick = no_tick, calls: int = 1) -> Lease:
        """Return the lease that this runner holds, or else a new one, for at least so many `calls`."""
        self._client.require_open()
        if isinstance(self._state, Holding):
            return self._state.channel.lease
        self._abandon()  # A second Ctrl-C may have cut the first one's short.
        assert isinstance(self._state, NoLease)
        lease = self._client.acquire(self.name, self._state.abandoned, tick, calls)
        log.debug("Caller %s holds lease %d of world %r", self.name, lease.id, self._client.options.name)
        self._state = Holding(Channel(lease, self._client.node, self._unreachable), 0, self._state.contended)
        if lease.warning:
            warnings.warn(lease.warning, RuntimeWarning, stacklevel=callers_stacklevel())
        return lease

    def release(self) -> None:
        """Give the lease up, so that the next call has a new one."""
        if isinstance(self._state, Holding):
            channel = self._state.channel
            self._state = NoLease()
            channel.close()

    def run(self, tasks: Sequence[Task], tick: Tick, sink: Sink) -> FinishedCall | None:
        """Under the `lease`: return every rank's reply, or raise the call's root cause. None if the lease was over."""
        assert isinstance(self._state, Holding)
        channel, calls, contended = self._state
        call = CallId(channel.lease.id, calls + 1)
        try:
            self._state = Calling(channel, call)
            sent_at = time.monotonic()
            channel.send(call, tasks, may_connect=not contended)  # Connecting does not pay for a single call.
            # A call whose lease is over may sit unanswered behind the next caller's, so then poll at once.
            first = Running(poll_at=sent_at if contended else sent_at + call_states.FIRST_POLL_SECONDS)
            ending, replies = self._follow(channel, call, sent_at, first, tick, sink)
        except BaseException:
            self._abandon()
            raise
        if isinstance(ending, Succeeded):
            self._state = Holding(channel, call.number)
            return FinishedCall(call, [replies[rank] for rank in range(len(tasks))], sent_at)
        if not isinstance(ending, Refused | Failed):
            self._abandon()
            raise RayparError(f"Ray lost a part of this call, so it may or may not have run: {channel.lost}")
        self._state = NoLease(contended=isinstance(ending, Refused))
        channel.close()
        if isinstance(ending, Failed):
            log.info("%s failed: %s", tasks[0].name, headline(ending.root_cause))
            raise _with_causes(ending.root_cause)
        log.debug("Lease %d is over, so %s will be sent again", call.lease, tasks[0].name)
        return None

    def _abandon(self) -> None:
        """Have the coordinator cancel a call that this runner has stopped following."""
        if isinstance(self._state, Calling):
            channel, call = self._state
            self._state = NoLease(abandoned=call)
            self._client.cancel(call)
            channel.close()
            log.info("Call %d of lease %d was cancelled", call.number, call.lease)

    def _follow(
        self, channel: Channel, call: CallId, sent_at: float, first: Open, tick: Tick, sink: Sink
    ) -> tuple[Ended, dict[int, Reply]]:
        """Collect replies and show output until the call has ended, and poll the coordinator when that is due."""
        state: Open | Ended = first
        replies: dict[int, Reply] = {}
        total = Replies(missing=len(channel.lease.workers))
        output_due: Collection[int] = ()
        debugger: Console | None = None
        interval = max(SLICE_SECONDS, total.missing / 20_000)  # Each slice looks at every rank that has yet to reply.
        try:
            while isinstance(state, Open):
                lost_before = len(channel.lost)
                fresh = channel.receive(time.monotonic() + interval)
                replies |= fresh
                total = total.plus(fresh.values(), lost=len(channel.lost) - lost_before)
                if output_due and (behind := [rank for rank in fresh if rank in output_due]):
                    _show(self._client.output(behind, tick), sink)  # It was written before what their replies bring.
                _show({rank: reply.output for rank, reply in fresh.items() if reply.output}, sink)
                state = call_states.on_replies(state, total, time.monotonic())
                if isinstance(state, Succeeded):
                    break
                if not total.missing:
                    time.sleep(max(0.0, state.poll_at - time.monotonic()))
                if time.monotonic() >= state.poll_at:
                    if console.is_in_use():  # This call may wait, over a link, for the world that is being debugged.
                        self._client.hold()
                    report = self._client.poll(call, not isinstance(state, Running), tick)
                    output_due = report.output_due
                    _show(report.output, sink)
                    if report.warning:
                        warnings.warn(report.warning, SlowRankWarning, stacklevel=callers_stacklevel())
                    if report.stopped:
                        debugger = debugger or Console(self._client, len(channel.lease.workers), sink)
                        if not (console.has_terminal() and in_main_thread(debugger.attend)):
                            debugger.skip(call)
                    now = time.monotonic()
                    state = call_states.on_report(state, report, total, now - sent_at, now, self._client.options)
                if isinstance(state, Open):
                    sink.show()
                    self._client.require_open()
                    tick()
        finally:
            sink.flush()
        return state, replies


def _show(output: Mapping[int, Output], sink: Sink) -> None:
    for rank in sorted(output):
        sink.write(rank, output[rank])


def _with_causes(error: RayparError) -> RayparError:
    """Unpickle the ranks' own exceptions, as the causes of an error.

    The coordinator leaves the ranks' own exceptions pickled, since loading one may import torch.
    """
    if isinstance(error, RankError):
        for failure in (error, *error.others):
            failure.__cause__ = unpickle_exception(vars(failure).pop("packed", None))
    return error
