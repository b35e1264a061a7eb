"""Taking one call to every rank, and seeing it through."""

from __future__ import annotations

import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import ray

from raypar.cluster.protocol import Grant, Outcome, RankInfo, Reply, Report, Task, Ticket
from raypar.comm.records import BALANCE_MODULUS
from raypar.errors import RankError, RayparError, SlowRankWarning, unpickle_exception
from raypar.world.echo import Echo
from raypar.world.link import Link

SLICE_SECONDS = 0.02
FIRST_LOOK_SECONDS = 0.1


class Courier:
    """Keeps the turn between calls, so that a call that goes well never involves the coordinator."""

    def __init__(self, link: Link, infos: Sequence[RankInfo]) -> None:
        self.name = uuid.uuid4().hex
        self.infos = infos
        self._link = link
        self._grant: Grant | None = None
        self._number = 0
        self._echo = Echo()

    def take(self, grant: Grant | None) -> None:
        self._grant, self._number = grant, 0
        self.infos = grant.infos if grant else self.infos

    def deliver(self, tasks: Sequence[Task], tick: Callable[[], None] = lambda: None) -> list[Reply]:
        """Return every rank's reply, or raise the call's first cause. `tick` is called while waiting, and may raise."""
        while True:
            self._link.require_open()
            if self._grant is None:
                self.take(self._link.ask("acquire", self.name, tick=tick))
            grant, self._grant = self._grant, None  # It is put back only if all goes well.
            assert grant is not None
            self._number += 1
            ticket = Ticket(grant.turn, self._number)
            try:
                refs = [actor.execute.remote(ticket, task) for actor, task in zip(grant.actors, tasks, strict=True)]
                outcome = self._follow(ticket, refs, tick)
            except BaseException:
                self._link.tell("cancel", ticket)
                raise
            finally:
                self._echo.flush()
            if isinstance(outcome, RayparError):
                raise _with_causes(outcome)
            if outcome is not None:
                self._grant = grant
                return outcome

    def _follow(self, ticket: Ticket, refs: list[Any], tick: Callable[[], None]) -> list[Reply] | RayparError | None:
        """Wait for the replies, or for a verdict. None means that the turn was over and nothing ran."""
        waiting = {ref: rank for rank, ref in enumerate(refs)}
        replies: dict[int, Reply] = {}
        lost: dict[int, Exception] = {}
        sent = time.monotonic()
        look_at, report, troubled = sent + FIRST_LOOK_SECONDS, Report(), False
        while True:
            ready = ray.wait(list(waiting), num_returns=len(waiting), timeout=SLICE_SECONDS)[0] if waiting else []
            if ready and report.more_output:
                look_at = 0.0  # Earlier output is still with the coordinator, and is to be shown first.
            fresh = {}
            for ref in ready:
                rank = waiting.pop(ref)
                try:
                    fresh[rank] = ray.get(ref)
                except ray.exceptions.RayError as error:
                    lost[rank] = error
            replies |= fresh
            if not troubled and (
                lost or any(each.outcome in (Outcome.FAILED, Outcome.REFUSED) for each in fresh.values())
            ):
                troubled, look_at = True, 0.0
            balanced = sum(each.balance for each in replies.values()) % BALANCE_MODULUS == 0
            complete = not waiting and not troubled and balanced
            if look_at == 0.0 or (not complete and (not waiting or time.monotonic() >= look_at)):
                report = self._look(ticket, tick)
                pause = min(0.25, max(0.05, (time.monotonic() - sent) / 4))
                look_at = time.monotonic() + max(pause, len(refs) / 1000)
            for rank, reply in sorted(fresh.items()):
                self._echo.write(rank, reply.output)
            if report.replaced_for > time.monotonic() - sent:
                return None
            if report.verdict is not None:
                return report.verdict
            if not waiting and not troubled and (balanced or report.finished):
                return [replies[rank] for rank in range(len(refs))]
            if not waiting and not lost and all(each.outcome is Outcome.REFUSED for each in replies.values()):
                return None
            if not waiting and (report.finished or time.monotonic() - sent > self._link.options.collective_timeout):
                self._link.tell("cancel", ticket)
                return RayparError(f"Ray lost a part of this call, so it may or may not have run: {lost}")
            if not waiting:
                time.sleep(SLICE_SECONDS)
            self._link.require_open()
            tick()

    def _look(self, ticket: Ticket, tick: Callable[[], None]) -> Report:
        report: Report = self._link.ask("inspect", ticket, tick=tick)
        for rank, output in sorted(report.output.items()):
            self._echo.write(rank, output)
        if report.warning:
            warnings.warn(report.warning, SlowRankWarning, stacklevel=2)
        return report


def _with_causes(error: RayparError) -> RayparError:
    if isinstance(error, RankError):
        for each in (error, *error.others):
            each.__cause__ = unpickle_exception(vars(each).pop("packed", None))
    return error
