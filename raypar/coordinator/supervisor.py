"""Turns, verdicts and recovery for one set of rank processes."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from raypar.cluster import probe
from raypar.coordinator import diagnosis
from raypar.coordinator.aborting import STOP_SECONDS, abort_communicators, stop_call
from raypar.coordinator.root_causes import RESTART, Cancelled, Wording, name_ranks, with_notes
from raypar.coordinator.worker_group import Crew
from raypar.errors import RankTimeout, RayparError
from raypar.protocol.calls import Grant, Report, Snapshot, State, Ticket

LOOK_SECONDS = 0.25  # A rank that takes longer to answer is left out of this look.
CLAIM_SECONDS = 2.0  # A turn that is not used within this may be taken away.
SEND_SECONDS = 10.0  # A call that has reached some ranks and not others for this long has lost its caller.
DEVICE_SECONDS = 2.0  # Operations on different CUDA streams may only seem to wait for each other, while a GPU is busy.
SLOW = "If it is only slow, raise collective_timeout."


class Supervisor:
    """Does nothing while calls go well. A caller brings it in when a call fails or takes a while."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self.options = crew, crew.options
        self.state = State.READY
        self.broken_by: RayparError | None = None
        self._wording = Wording(crew.options.layout, crew.infos)
        self._size = len(crew.actors)
        self._turn, self._holder, self._granted, self._reserved = crew.number << 32, "", 0.0, 0
        self._turn_is_live = False
        self._queue, self._judging = asyncio.Lock(), asyncio.Lock()
        self._verdicts: OrderedDict[int, tuple[Ticket, RayparError]] = OrderedDict()
        self._last: OrderedDict[int, int] = OrderedDict()  # The last call of each turn that is over.
        self._suspicion: tuple[Hashable, float] | None = None
        self._warned: Hashable = None
        self._stopped: dict[int, Snapshot] = {}
        self._damage = ""  # What the last abort left that cannot be trusted, until a caller has been told.
        self._recovery: asyncio.Task[None] | None = None
        self._mourning = asyncio.create_task(self._mourn())

    async def acquire(self, caller: str, calls: int) -> Grant:
        """Give `caller` the turn, for at least `calls` calls, once the running call has ended."""
        async with self._queue:
            if self._turn_is_live:
                await asyncio.shield(self._end_turn(caller))
            async with self._judging:  # An abort may be under way. Only at its end is it known who has yet to stop.
                pass
            if self._recovery is not None:
                await self._recovered(self._recovery)
            self._raise_if_broken()
            self._turn += 1
            count = max((each.group_count for each in self._stopped.values()), default=0)
            self._holder, self._reserved, self._turn_is_live = caller, calls, True
            await self._from_all("open", self._turn, count)
            self._granted = time.monotonic()
            warning, self._damage = self._damage and f"The last call was cancelled. {self._damage}", ""
            return Grant(self._turn, self.crew.actors, self.crew.infos, self.crew.doors, self.crew.secret, warning)

    async def inspect(self, ticket: Ticket, with_output: bool = True) -> Report:
        """Look at a call once. If it has failed, stop it everywhere and say why."""
        async with self._judging:
            report = Report()
            if self._is_live(ticket):
                await self._examine(ticket, report, with_output)
            if self.crew.first_death.done():
                await asyncio.wait([self._mourning])
            failed, verdict = self._verdicts.get(ticket.turn, (ticket, None))
            report.verdict = (verdict if failed == ticket else None) or self.broken_by
            report.finished |= not self._is_live(ticket)
            over = not self._is_live(ticket) or ticket.turn in self._last
            report.refused = over and ticket.number > self._last.get(ticket.turn, 0)
            if with_output:
                report.output, report.more_output = self.crew.take_output()
            return report

    async def cancel(self, ticket: Ticket) -> None:
        async with self._judging:
            if self._is_live(ticket):
                await self._abort(True)
                damage = self._damage  # Nobody reads this verdict, so it is kept for the next call.
                self._conclude(ticket, Cancelled("The call was cancelled, or its caller vanished."))
                self._damage = damage

    async def check(self, seconds: float) -> None:
        answers = await self.crew.ask("look", seconds=seconds)
        if self.crew.first_death.done():
            await asyncio.wait([self._mourning])
        self._raise_if_broken()
        if silent := self._silent(answers):
            raise await self._frozen(silent, seconds)
        if self._recovery is not None:
            await self._recovered(self._recovery, seconds)

    def retire(self, why: RayparError) -> None:
        """The processes are about to be ended on purpose."""
        self._mourning.cancel()
        self._mourning = asyncio.create_task(asyncio.sleep(0))
        self._break(why, replace=True)

    async def _examine(self, ticket: Ticket, report: Report, with_output: bool) -> None:
        answers = await self.crew.ask("look", with_output, seconds=LOOK_SECONDS)
        here = {rank: each for rank, each in answers.items() if each.ticket == ticket}
        if self.crew.first_death.done():
            return
        if here:
            speaker = max(here.values(), key=lambda each: each.failure is not None)
            self._wording = Wording(speaker.layout, self.crew.infos)
        if any(each.failure for each in here.values()):
            await self._settle_failure(ticket, here, with_output)
            return
        mismatch = diagnosis.disagreement(here) or diagnosis.desertion(here) or self._deadlock(here)
        verdict = self._wording.mismatch(mismatch) if mismatch else await self._lateness(here, report)
        if verdict is not None:
            await self._abort(with_output)
            self._conclude(ticket, verdict)
        report.finished = len(here) == self._size and not any(each.running for each in here.values())

    async def _settle_failure(self, ticket: Ticket, before: dict[int, Snapshot], with_output: bool) -> None:
        after = await self._abort(with_output)
        here = {**before, **{rank: each for rank, each in after.items() if each.ticket == ticket}}
        failures = {rank: each.failure for rank, each in here.items() if each.failure}
        own = {rank: failure for rank, failure in failures.items() if failure.own}
        mismatch = None if own else diagnosis.disagreement(here)
        if not own and (across := {rank: each.summary for rank, each in failures.items() if each.link_mismatch}):
            mismatch = diagnosis.Mismatch("The two worlds of a link disagree", across)
        if not mismatch and not (own and self.options.recover) and (silent := self._silent(after)):
            # A lost connection is never the cause. A peer has probably died, which Ray is about to notice.
            seconds = 2.0 if own else min(self.options.collective_timeout, 60.0)
            await self.crew.ask("look", seconds=seconds, ranks=silent)
        if self.crew.died_by_itself:
            return
        lost = {rank: each.failure for rank, each in before.items() if each.failure}
        self._conclude(ticket, self._wording.mismatch(mismatch) if mismatch else self._wording.raised(own or lost))

    def _deadlock(self, here: dict[int, Snapshot]) -> diagnosis.Mismatch | None:
        found, now = diagnosis.deadlock(here), time.monotonic()
        if found is None or self._suspicion is None or self._suspicion[0] != found.state:
            self._suspicion = found and (found.state, now)
            return None
        seconds = 0.05
        if any(here[rank].has_helpers for rank in found.mismatch.calls):
            seconds = self.options.patience  # Another thread of a waiting rank may yet issue what the others wait for.
        elif found.on_device:
            seconds = DEVICE_SECONDS
        return found.mismatch if now - self._suspicion[1] > seconds else None

    async def _lateness(self, here: dict[int, Snapshot], report: Report) -> RayparError | None:
        waits = list(diagnosis.waits(here))
        if overdue := [wait for wait in waits if wait.seconds > wait.record.timeout]:
            wait = max(overdue, key=lambda each: (bool(each.missing), each.seconds))
            late = diagnosis.laggards(wait, here)
            what = self._wording.waiting(wait, late)
            silent = [rank for rank in wait.record.group.members if rank not in here]
            return self._wording.timed_out(
                what, late or silent or wait.record.group.members, await self.crew.stacks(), SLOW
            )
        for rank, snapshot in here.items():
            if snapshot.link_wait and snapshot.link_wait[1] > self.options.patience:
                what = f"Rank {rank} has waited {snapshot.link_wait[1]:.0f} s in {snapshot.link_wait[0]}. Both worlds must "
                what += "use a link at the same time: submit() on one, and then call the other."
                if snapshot.link_wait[1] > self.options.collective_timeout:
                    return RankTimeout(what, rank=rank, missing=[], stacks={})
                if self._warned != snapshot.ticket:
                    self._warned, report.warning = snapshot.ticket, what
                return None
        silence = {rank: box.silent_for for rank, box in enumerate(self.crew.mailboxes)}
        if frozen := [rank for rank, seconds in silence.items() if seconds > self.options.collective_timeout]:
            return await self._frozen(frozen, self.options.collective_timeout)
        longest = max(waits, key=lambda each: each.seconds, default=None)
        subject: Hashable = None
        if longest is not None and longest.seconds > self.options.patience:
            subject = longest.record.lane, longest.record.call, longest.record.seq
            warning = self._wording.waiting(longest, diagnosis.laggards(longest, here))
        elif quiet := [rank for rank, seconds in silence.items() if seconds > self.options.patience]:
            subject = self.crew.mailboxes[quiet[0]].orders[0][0]
            warning = f"No sign of life from {name_ranks(quiet)} for {silence[quiet[0]]:.0f} s."
        if subject is not None and subject != self._warned:
            self._warned, report.warning = subject, f"{warning} world.stacks() shows where every rank is."
        return None

    async def _abort(self, with_output: bool) -> dict[int, Snapshot]:
        """Stop the running call on every rank. Those that take their time are left to a task of their own."""
        self._turn_is_live = False
        answers, self._damage = await stop_call(self.crew, with_output)
        self._stopped = _stopped(answers)
        if len(self._stopped) < self._size and self.state is State.READY:
            self.state = State.RECOVERING
            self._recovery = asyncio.create_task(self._keep_stopping())
        return answers

    async def _keep_stopping(self) -> None:
        while self.state is State.RECOVERING:
            if not (left := self._silent(self._stopped)):
                self.state, self._recovery = State.READY, None
                return
            answers = await self.crew.ask("abort", STOP_SECONDS, False, True, seconds=1.0, ranks=left)
            answers |= await abort_communicators(self.crew, [r for r in answers if answers[r].communicators], False)
            self._stopped |= _stopped(answers)
            await asyncio.sleep(0.01)

    async def _recovered(self, recovery: asyncio.Task[None], seconds: float | None = None) -> None:
        seconds = seconds or self.options.collective_timeout
        await asyncio.wait([recovery], timeout=seconds)
        if self.state is State.RECOVERING and (left := self._silent(self._stopped)):
            what = f"It has not left the last, failed call in {seconds:g} s, and cannot be interrupted."
            raise self._wording.timed_out(what, left, await self.crew.stacks(), f"Wait for it, or: {RESTART}")

    def _conclude(self, ticket: Ticket, verdict: RayparError) -> None:
        if ended := self.crew.ended:
            self._break(self._wording.ended(*next(iter(ended.items())), verdict), replace=True)
        losses = [self._wording.lost(rank, why) for rank, why in ended.items()]
        self._verdicts[ticket.turn] = ticket, with_notes(verdict, losses or [self._damage])
        self._damage = ""
        while len(self._verdicts) > 64:
            self._verdicts.popitem(last=False)
        self._close_turn(ticket)
        if not self.options.recover:
            headline = str(verdict).partition("\n")[0]
            self._break(RayparError(f"An earlier call failed, and this world has recover=False. {RESTART}\n{headline}"))

    async def _end_turn(self, caller: str) -> None:
        """Take the turn away without its holder's help: that may be busy, or gone."""
        turn, progress = self._turn, 0
        while self._turn_is_live and caller != self._holder and time.monotonic() - self._granted < CLAIM_SECONDS:
            answers = await self._from_all("look")
            if (started := self._latest(answers).number) >= self._reserved:
                break
            if started > progress or any(each.running for each in answers.values()):
                progress, self._granted = started, time.monotonic()
            await asyncio.sleep(0.002 if progress == 0 else 0.1)
        answers = await self.crew.ask("pause", seconds=self.options.collective_timeout)
        last = self._latest(answers).number
        async with self._judging:
            if self._turn_is_live and (silent := self._silent(answers)) and not self.crew.first_death.done():
                verdict = await self._frozen(silent, self.options.collective_timeout)
                await self._abort(False)
                self._conclude(Ticket(turn, last), verdict)
                raise verdict
            if self._turn_is_live:
                self._close_turn(Ticket(turn, last))
                await self.crew.ask("limit", last, seconds=0)
        begun, pause = time.monotonic(), 0.001
        while last and not (await self.inspect(Ticket(turn, last), with_output=False)).finished:
            if time.monotonic() - begun > SEND_SECONDS:
                answers = await self.crew.ask("look", seconds=LOOK_SECONDS)
                if any(each.ticket != (turn, last) for each in answers.values()):
                    await self.cancel(Ticket(turn, last))
            await asyncio.sleep(pause := min(pause * 1.5, 0.25))
        self._turn_is_live = False

    async def _from_all(self, order: str, *args: Any) -> dict[int, Any]:
        answers = await self.crew.ask(order, *args, seconds=self.options.collective_timeout)
        if self.crew.first_death.done():
            await asyncio.wait([self._mourning])
        self._raise_if_broken()
        if silent := self._silent(answers):
            raise await self._frozen(silent, self.options.collective_timeout)
        return answers

    async def _frozen(self, ranks: list[int], seconds: float) -> RayparError:
        what = f"It has shown no sign of life for {seconds:g} s."
        return self._wording.timed_out(what, ranks, await self.crew.stacks(0.1), f"If it stays so: {RESTART}")

    async def _mourn(self) -> None:
        rank, error = await asyncio.shield(self.crew.first_death)
        self._turn_is_live = False
        if rank in self.crew.ended:
            _, cause = self._verdicts.get(self._turn) or self._verdicts.get(self._turn - 1) or (None, None)
            self._break(self._wording.ended(rank, self.crew.ended[rank], cause))
            return
        stopping = asyncio.create_task(self.crew.ask("abort", STOP_SECONDS, True, seconds=LOOK_SECONDS))
        output: list[str] = await probe.on_node(self.crew.locations[rank], probe.last_output, [])
        await stopping
        await self.crew.ask("abort", STOP_SECONDS, True, True, seconds=0)  # Else the survivors' kernels spin on.
        self._break(self._wording.died(rank, error, output), replace=True)  # It outranks what recover=False made of it.

    def _close_turn(self, last: Ticket) -> None:
        self._last[last.turn] = last.number
        while len(self._last) > 4096:
            self._last.popitem(last=False)

    def _break(self, why: RayparError, replace: bool = False) -> None:
        self.state, self._turn_is_live = State.BROKEN, False
        if replace or self.broken_by is None:
            self.broken_by = why

    def _raise_if_broken(self) -> None:
        if self.broken_by is not None:
            raise self.broken_by.with_traceback(None)

    def _latest(self, answers: dict[int, Snapshot]) -> Ticket:
        """The last call of this turn that any rank has started; its number is 0 if there is none."""
        return max(Ticket(self._turn, 0), *(each.ticket or Ticket(0, 0) for each in answers.values()), Ticket(0, 0))

    def _is_live(self, ticket: Ticket) -> bool:
        return self._turn_is_live and ticket.turn == self._turn

    def _silent(self, answers: dict[int, Any]) -> list[int]:
        return [rank for rank in range(self._size) if rank not in answers]


def _stopped(answers: dict[int, Snapshot]) -> dict[int, Snapshot]:
    return {rank: each for rank, each in answers.items() if not each.running and not each.communicators}
