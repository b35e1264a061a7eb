"""Taking one call to every rank, and seeing it through."""

from __future__ import annotations

import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raypar.comm.records import BALANCE_MODULUS
from raypar.errors import RankError, RayparError, SlowRankWarning, unpickle_exception
from raypar.ipc.sockets import Address
from raypar.protocol.calls import Grant, Outcome, RankInfo, Reply, Report, Task, Ticket, made
from raypar.world.coordinator_client import Link
from raypar.world.dispatch.channel import Channel
from raypar.world.display.echo import Echo, Sink

SLICE_SECONDS = 0.02
FIRST_LOOK_SECONDS = 0.1
OUTPUT_LOOKS = 20
_TROUBLE = (Outcome.FAILED, Outcome.REFUSED)


def _no_tick() -> None:
    pass


class Flight(NamedTuple):
    """A call that has been sent."""

    channel: Channel
    ticket: Ticket
    sent: float
    fresh: dict[int, Reply]


class Courier:
    """Keeps the turn between calls, so that a call that goes well never involves the coordinator."""

    def __init__(self, link: Link, infos: Sequence[RankInfo]) -> None:
        self.name = uuid.uuid4().hex
        self.infos = infos
        self._link = link
        self._channel: Channel | None = None
        self._unreachable: Counter[Address] = Counter()
        self._number = 0
        self._in_the_air: tuple[Channel, Ticket] | None = None  # The last call that was sent.
        self._contended = False  # The last turn went to another caller.
        self._echo = Echo()

    def take(self, grant: Grant) -> None:
        self._channel, self._number, self.infos = Channel(grant, self._link.node, self._unreachable), 0, grant.infos
        if grant.warning:
            warnings.warn(grant.warning, RuntimeWarning, stacklevel=2)

    def is_connected(self) -> bool:
        """Whether a call can be sent without waiting for anything."""
        return self._channel is not None and self._channel.is_direct()

    def send_off(self, tasks: Sequence[Task], seconds: float) -> list[Reply] | Flight:
        """The replies, if all goes well within `seconds`. Else the call's flight, which `deliver` must take next."""
        try:
            flight = self._take_off(tasks, seconds)
        except BaseException:
            self._abandon()
            raise
        if (replies := _uneventful(flight.fresh, len(tasks))) is None:
            return flight
        self._channel = flight.channel
        return replies

    def deliver(
        self,
        tasks: Sequence[Task],
        tick: Callable[[], None] = _no_tick,
        sink: Sink | None = None,
        flight: Flight | None = None,
    ) -> list[Reply]:
        """Return every rank's reply, or raise the call's first cause. `tick` is called while waiting, and may raise."""
        while True:
            if flight is None and self._channel is None:
                self.take(self._link.ask("acquire", self.name, tick=tick))
            try:
                sent, flight = flight or self._take_off(tasks), None
                outcome = _uneventful(sent.fresh, len(tasks)) or self._follow(sent, tick, sink or self._echo)
            except BaseException:
                self._abandon()
                raise
            if isinstance(outcome, list):
                self._channel = sent.channel
                return outcome
            sent.channel.close()
            self._contended = outcome is None
            if outcome is not None:
                raise _with_causes(outcome)

    def _take_off(self, tasks: Sequence[Task], seconds: float = SLICE_SECONDS) -> Flight:
        self._link.require_open()
        channel, self._channel = self._channel, None  # It is put back only if all goes well.
        assert channel is not None
        self._number += 1
        ticket, sent = made(Ticket, (channel.turn, self._number)), time.monotonic()
        self._in_the_air = channel, ticket
        # Connecting does not pay while callers take turns call by call.
        channel.send(ticket, tasks, direct=self._number > 1 or not self._contended)
        return made(Flight, (channel, ticket, sent, channel.receive(sent + seconds)))

    def _abandon(self) -> None:
        if self._channel is None and self._in_the_air is not None:
            channel, ticket = self._in_the_air
            self._link.tell("cancel", ticket)
            channel.close()

    def _follow(self, flight: Flight, tick: Callable[[], None], echo: Sink) -> list[Reply] | RayparError | None:
        """Wait for the replies, or for a verdict. None means that the turn was over and nothing ran."""
        channel, ticket, sent, fresh = flight
        replies: dict[int, Reply] = {}
        # A call whose turn is over may sit unanswered behind the next caller's, so then look at once.
        look_at, report, troubled = sent + FIRST_LOOK_SECONDS * (not self._contended), Report(), False
        try:
            while True:
                replies |= fresh
                for _ in range(OUTPUT_LOOKS):  # A rank's earlier output is to be shown before its reply's.
                    if not report.verdict and fresh.keys() & report.more_output:
                        report = self._look(ticket, tick, echo)
                urgent = not troubled and bool(channel.lost or any(each.outcome in _TROUBLE for each in fresh.values()))
                troubled |= urgent
                balanced = sum(each.balance for each in replies.values()) % BALANCE_MODULUS == 0
                answered = len(replies) + len(channel.lost) == channel.size
                if urgent or (troubled or not balanced if answered else time.monotonic() >= look_at):
                    report = self._look(ticket, tick, echo)
                    pause = min(0.25, max(0.05, (time.monotonic() - sent) / 4))
                    look_at = time.monotonic() + max(pause, channel.size / 1000)
                for rank, reply in sorted(fresh.items()):
                    echo.write(rank, reply.output)
                if answered and not troubled and not report.verdict and (balanced or report.finished):
                    return [replies[rank] for rank in range(len(replies))]
                if report.replaced_for > time.monotonic() - sent or (report.refused and not report.verdict):
                    return None
                if report.verdict is not None:
                    return report.verdict
                if answered and (report.finished or time.monotonic() - sent > self._link.options.collective_timeout):
                    self._link.tell("cancel", ticket)
                    return RayparError(f"Ray lost a part of this call, so it may or may not have run: {channel.lost}")
                if answered:
                    time.sleep(0.02)
                self._link.require_open()
                echo.show()
                tick()
                fresh = channel.receive(time.monotonic() + SLICE_SECONDS)
        finally:
            echo.flush()

    def _look(self, ticket: Ticket, tick: Callable[[], None], echo: Sink) -> Report:
        report: Report = self._link.ask("inspect", ticket, tick=tick)
        for rank, output in sorted(report.output.items()):
            echo.write(rank, output)
        if report.warning:
            warnings.warn(report.warning, SlowRankWarning, stacklevel=2)
        return report


def _uneventful(fresh: dict[int, Reply], size: int) -> list[Reply] | None:
    """The replies in rank order, if all are in and there is nothing to show or to look into."""
    balance = 0
    for reply in fresh.values():
        if reply.output or reply.outcome in _TROUBLE:
            return None
        balance += reply.balance
    return [fresh[rank] for rank in range(size)] if len(fresh) == size and balance % BALANCE_MODULUS == 0 else None


def _with_causes(error: RayparError) -> RayparError:
    if isinstance(error, RankError):
        for each in (error, *error.others):
            each.__cause__ = unpickle_exception(vars(each).pop("packed", None))
    return error
