"""The states of a call that has been sent, as its caller sees them, and the steps between them as pure functions.

Running -> Succeeded                 every rank has replied, and the checksums cancel
Running -> Unbalanced -> Succeeded   they do not, but the coordinator finds only a background thread's traffic
Running -> Failing                   a rank failed or refused the call, or its reply was lost
any of those -> Failed or Refused    as the coordinator reports
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from raypar.comm.records import BALANCE_MODULUS
from raypar.errors import RayparError
from raypar.protocol.calls import Outcome, Reply
from raypar.protocol.leases import CallReport
from raypar.protocol.options import LaunchOptions

FIRST_POLL_SECONDS = 0.1
RETRY_SECONDS = 0.02
_BAD = (Outcome.FAILED, Outcome.REFUSED)


class Replies(NamedTuple):
    """What the replies so far add up to."""

    missing: int
    any_bad: bool = False
    balance: int = 0

    def plus(self, replies: Iterable[Reply], lost: int) -> Replies:
        missing, any_bad, balance = self
        for reply in replies:
            missing -= 1
            any_bad = any_bad or reply.outcome in _BAD
            balance += reply.balance
        return Replies(missing - lost, any_bad or lost > 0, balance % BALANCE_MODULUS)


class Running(NamedTuple):
    """Replies are still to come."""

    poll_at: float


class Unbalanced(NamedTuple):
    """All ranks have returned, but some collective has not met its match."""

    poll_at: float


class Failing(NamedTuple):
    """Some rank has failed, and the coordinator has yet to say why."""

    poll_at: float


class Succeeded:
    """All ranks have returned, and their collectives match."""


class Refused:
    """The call came after its lease was over. No rank has started it or will, so it can be sent again."""


class Failed(NamedTuple):
    """The coordinator has stopped the call, and found its root cause."""

    root_cause: RayparError


class ReplyLost:
    """A reply was lost, although no rank has failed."""


Open = Running | Unbalanced | Failing
Ended = Succeeded | Refused | Failed | ReplyLost


def on_replies(state: Open, replies: Replies, now: float) -> Open | Succeeded:
    """Take a step on the replies that have come so far."""
    if not isinstance(state, Running):
        return state
    if replies.any_bad:
        return Failing(poll_at=now)
    if replies.missing:
        return state
    return Unbalanced(poll_at=now) if replies.balance else Succeeded()


def on_report(
    state: Open, report: CallReport, replies: Replies, age: float, now: float, options: LaunchOptions
) -> Open | Ended:
    """Take a step on the coordinator's report. `age` is the time since the call was sent."""
    sent_after_restart = report.replaced_for > age
    if sent_after_restart or (report.refused and report.root_cause is None):
        return Refused()
    if report.root_cause is not None:
        return Failed(report.root_cause)
    if isinstance(state, Unbalanced) and report.finished:
        return Succeeded()
    if replies.missing:
        pause = max(min(0.25, age / 4), 0.05, options.round_seconds / 2)
        return state._replace(poll_at=now + pause)
    if report.finished or age > options.collective_timeout:
        return ReplyLost()
    return state._replace(poll_at=now + RETRY_SECONDS)
