"""Leases, diagnosis and recovery for one worker group. It carries out what `states` and `monitor` decide."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from raypar.coordinator import abort, group_states
from raypar.coordinator.diagnosis import mismatches, monitor
from raypar.coordinator.diagnosis.monitor import CallMonitor
from raypar.coordinator.diagnosis.root_causes import RootCauses, with_notes
from raypar.coordinator.group_states import Broken, GroupState, Idle, Leased, Recovering
from raypar.coordinator.history import History
from raypar.coordinator.worker_group import WorkerGroup
from raypar.errors import Cancelled, RankTimeout, RayparError
from raypar.ipc.polling import wait_until_async
from raypar.protocol.calls import CallId, Upkeep
from raypar.protocol.commands import (
    Abort,
    Command,
    Dump,
    Heartbeat,
    Limit,
    MarkTorn,
    OpenLease,
    Pause,
    Ping,
    RecorderDump,
)
from raypar.protocol.leases import CallReport, Lease
from raypar.protocol.state import Position
from raypar.util.messages import HEALS, RESTART, headline

A = TypeVar("A")
# From the new holder, its lease, where the ranks stand, and the last call that failed: the call that it must make first.
UpkeepFor = Callable[[str, int, Sequence[Position], CallId | None], Awaitable[Upkeep | None]]
CLAIM_SECONDS = 2.0  # A lease that is not used for this long may be taken away, even before its promised calls.
SEND_SECONDS = 10.0  # A call that has reached some ranks and not others for this long has lost its caller.
ABSENT_SECONDS = 10.0  # So has one that is stopped in the debugger, if no console has been heard of for this long.

log = logging.getLogger(__name__)


class Supervisor:
    """Gives out one worker group's lease, and finds out why a call has failed.

    Does nothing while calls go well and are quick. A caller polls it when a call fails or takes a while.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self.state: GroupState = Idle()
        self._options = group.options
        self._after_death = HEALS if group.options.heals else RESTART
        self._causes = RootCauses(group.options.layout, group.processes.infos, self._after_death)
        self.history = History()
        # Lease ids begin with the group's, so a call sent before a restart cannot match a later lease.
        self._last_lease = group.id << 32
        self.last_failed: CallId | None = None
        self._damage: str | None = None  # Of that call, until the ranks have been told what it has torn.
        self._monitor: CallMonitor | None = None
        self._held_at = -math.inf
        self._granting = asyncio.Lock()  # Callers queue here.
        self._diagnosing = asyncio.Lock()  # Held from a look at a call to the end of the abort that follows from it.
        self._recovery: asyncio.Task[None] | None = None
        self._death_handler = asyncio.create_task(self._on_death())

    async def acquire(self, caller: str, calls: int, upkeep_for: UpkeepFor) -> Lease:
        """Give `caller` the lease, for at least `calls` calls, once the running call has ended."""
        async with self._granting:
            if isinstance(self.state, Leased):
                await self._revoke(self.state, caller)
            async with self._diagnosing:
                pass
            await self._wait_for_recovery(self._options.collective_timeout)
            await self._raise_if_broken()
            idle = self.state
            assert isinstance(idle, Idle), idle
            self._last_lease += 1
            leased = Leased(self._last_lease, caller, calls, time.monotonic())
            self._enter(leased)
            warning = idle.warning and f"The last call was cancelled. {idle.warning}"
            try:
                positions = await self._ask_all(OpenLease(leased.lease, idle.group_count, self.last_failed))
                await self._mark_torn(positions.values())
            except RankTimeout as error:
                raise with_notes(error, [warning]) from None
            upkeep = await upkeep_for(caller, leased.lease, list(positions.values()), self.last_failed)
            await self._raise_if_broken()
            if self.state is leased:
                self.state = replace(leased, calls=calls and calls + (upkeep is not None), granted_at=time.monotonic())
            ranks = self.group.processes
            layout = self._options.layout
            return Lease(
                leased.lease, ranks.workers, ranks.infos, ranks.endpoints, ranks.secret, layout, warning, upkeep
            )

    async def poll(self, call: CallId, suspect: bool, with_output: bool = True) -> CallReport:
        """Look at a call once. If it has failed, stop it everywhere and say why.

        A caller that has had a bad reply calls it `suspect`. Otherwise heartbeats decide whether a dump is needed.
        """
        async with self._diagnosing:
            report = CallReport()
            if group_states.may_run(self.state, call):
                await self._examine(call, suspect, with_output, report)
            await self._wait_for_death_handler()
            report.root_cause = self.history.root_cause(call)
            if report.root_cause is None and isinstance(self.state, Broken):
                report.root_cause = self.state.error
            if not group_states.may_run(self.state, call):
                report.finished = True
                report.refused = self.history.was_refused(call)
            if with_output:
                report.output = self.group.take_output()
                report.output_due = set(self.group.output_due())
            return report

    async def cancel(self, call: CallId) -> None:
        """Stop a call on every rank, if it may still be running."""
        async with self._diagnosing:
            if group_states.may_run(self.state, call):
                # Nobody reads this error, so what it would say of damage goes to the next holder as a warning.
                stopped = await self._abort(with_output=True, warn_next_holder=True)
                self._conclude(call, Cancelled("The call was cancelled, or its caller vanished."), stopped.damage)
                self.group.take_output()

    def hold(self) -> None:
        """Take note that somebody is at the debugger's prompt."""
        self._held_at = time.monotonic()

    async def check(self, seconds: float, replace_frozen: bool) -> None:
        """Raise unless every rank answers within `seconds`, and none is still in a failed call."""
        if replace_frozen:
            await self.group.ask(Ping(), seconds)
            self._give_up_frozen(seconds)
        await self._ask_all(Ping(), seconds)
        await self._wait_for_recovery(seconds)

    async def loss(self) -> RayparError | None:
        """Wait until a rank is lost, and say how. None if the group is retired first."""
        await asyncio.wait([self._death_handler])
        assert isinstance(self.state, Broken)
        return None if self._death_handler.cancelled() else self.state.error

    def retire(self, why: RayparError) -> None:
        """Stop watching, since the processes are about to be ended on purpose. Later requests raise `why`."""
        self._death_handler.cancel()
        self.state = group_states.on_loss(self.state, why, outranks=True)

    async def _mark_torn(self, positions: Collection[Position]) -> None:
        """After a failed call, have the ranks mark the weights that it may have left half updated."""
        if self._damage is None:
            return
        why = ""
        if abort.WEIGHTS_LOST in self._damage:
            why = "NCCL may have left garbage in a failed call that updated them"
        elif len({position.updates for position in positions}) > 1:
            why = "only some ranks had updated them when a call failed or was cancelled"
        if why or self._damage:
            await self._ask_all(MarkTorn(why, bool(self._damage)))
        self._damage = None

    async def _examine(self, call: CallId, suspect: bool, with_output: bool, report: CallReport) -> None:
        """Fill in a report on a running call: from heartbeats, and if they look wrong from a dump."""
        group = self.group
        if self._monitor is None or self._monitor.call != call:
            self._monitor = CallMonitor(call, self._options, time.monotonic())
        watching = self._monitor
        watching.hold(self._held_at)
        if not suspect:
            await self._refresh_heartbeats(watching, with_output)
            heartbeats = group.heartbeats()
            report.finished = monitor.has_succeeded(call, heartbeats)
            if report.finished or not watching.is_dump_due(heartbeats, group.silences(), time.monotonic()):
                return
        snapshots = _of_call(call, await group.ask(Dump(with_output=with_output), group.answer_seconds()))
        if group.first_death.done():
            return
        if snapshots:
            speaker = max(snapshots.values(), key=lambda dump: dump.failure is not None)
            self._causes = RootCauses(speaker.layout, group.processes.infos, self._after_death)
        report.finished = len(snapshots) == len(group.ranks) and not any(dump.running for dump in snapshots.values())
        match watching.diagnose(snapshots, group.silences(), time.monotonic()):
            case monitor.InDebugger():
                report.stopped = True
            case monitor.Raised():
                await self._on_raised(call, snapshots, with_output)
            case mismatches.Mismatch() as mismatch:
                await self._fail(call, self._causes.mismatch(mismatch), with_output)
            case monitor.Late(ranks, what):
                remedy = "If it is only slow, raise collective_timeout."
                await self._fail(call, self._causes.timed_out(what, await group.stacks(ranks), remedy), with_output)
            case monitor.LinkTimeout(rank, what):
                await self._fail(call, RankTimeout(what, rank=rank, missing=[], stacks={}), with_output)
            case monitor.Frozen(ranks):
                await self._fail(call, await self._frozen(ranks, self._options.collective_timeout), with_output)
            case monitor.Slow(_, warning):
                log.warning("%s", warning)
                report.warning = warning

    async def _refresh_heartbeats(self, watching: CallMonitor, with_output: bool) -> None:
        """Ask only the ranks that have gone quiet, and those that have output."""
        now = time.monotonic()
        members = list(enumerate(self.group.members))
        quiet = [
            rank for rank, member in members if watching.has_missed_heartbeats(member.heartbeat, member.heard_at, now)
        ]
        self.group.tell(Ping(), [rank for rank in quiet if not self.group.members[rank].commands])
        if with_output and (printing := [rank for rank, member in members if member.heartbeat.has_output]):
            await self.group.ask(Ping(with_output=True), self.group.answer_seconds(), printing)

    async def _on_raised(self, call: CallId, before: dict[int, RecorderDump], with_output: bool) -> None:
        """Stop a call in which some rank has raised, and choose its root cause."""
        stopped = await self._abort(with_output)
        found = mismatches.first_failures(before, _of_call(call, stopped.answers))
        silent = self.group.absent_from(stopped.answers)
        if silent and not isinstance(found, mismatches.Mismatch):
            # A lost connection is never the root cause, and torch's own groups report one as the program's error.
            # A peer has probably died, which Ray is about to notice.
            if self._options.heals or not any(failure.own for failure in found.values()):
                await self.group.ask(Ping(), min(self._options.collective_timeout, 60.0), silent)
            elif not self._options.recover:
                await self.group.ask(Ping(), 2.0, silent)
        if not self.group.died_by_itself:
            error = (
                self._causes.mismatch(found) if isinstance(found, mismatches.Mismatch) else self._causes.raised(found)
            )
            self._conclude(call, error, stopped.damage)

    async def _fail(self, call: CallId, root_cause: RayparError, with_output: bool) -> None:
        stopped = await self._abort(with_output)
        self._conclude(call, root_cause, stopped.damage)

    async def _abort(self, with_output: bool, warn_next_holder: bool = False) -> abort.AbortResult:
        """Stop the running call on every rank. Those that take their time are left to a task of their own."""
        self._enter(group_states.on_abort(self.state))
        stopped = await abort.stop_call(self.group, with_output)
        self._give_up_frozen(self._options.collective_timeout)
        warning = stopped.damage if warn_next_holder else ""
        self._enter(group_states.on_abort_answers(self.state, self.group.ranks, stopped.answers, warning))
        if isinstance(self.state, Recovering):
            self._recovery = asyncio.create_task(self._recover())
        return stopped

    async def _recover(self) -> None:
        """Go on interrupting the ranks that have not left an aborted call, until all have."""

        async def has_ended() -> bool:
            if isinstance(self.state, Recovering):
                answers = await abort.stop_again(self.group, sorted(self.state.left))
                if isinstance(self.state, Recovering):
                    self._enter(group_states.on_abort_answers(self.state, self.group.ranks, answers))
            return not isinstance(self.state, Recovering)

        await wait_until_async(has_ended, math.inf, longest_pause=0.01)  # Nobody waits for this without a bound.

    async def _wait_for_recovery(self, seconds: float) -> None:
        if isinstance(self.state, Recovering) and self._recovery is not None:
            await asyncio.wait([self._recovery], timeout=seconds)
        if isinstance(self.state, Recovering):
            what = f"It has not left the last, failed call in {seconds:g} s, and cannot be interrupted."
            if self._options.heals and seconds >= self._options.collective_timeout:
                for rank in self.state.left:
                    self.group.give_up(rank, f"it has not left a failed call in {seconds:g} s")
                await self._raise_if_broken()
            stacks = await self.group.stacks(sorted(self.state.left))
            raise self._causes.timed_out(what, stacks, f"Wait for it, or: {RESTART}")

    def _conclude(self, call: CallId, root_cause: RayparError, damage: str) -> None:
        """Record why a call has failed, for all who ask about it."""
        log.warning("Call %d of lease %d failed: %s", call.number, call.lease, headline(root_cause))
        self.last_failed = call
        self._damage = damage
        given_up = self.group.given_up
        if given_up:
            rank, why = next(iter(given_up.items()))
            self._enter(group_states.on_loss(self.state, self._causes.given_up(rank, why, root_cause), outranks=True))
        losses = [self._causes.describe_loss(rank, why) for rank, why in given_up.items()]
        if given_up and self._options.heals and isinstance(self.state, Broken):
            self.history.end_lease(call, self.state.error)  # As after any death, so that the call runs again.
        else:
            self.history.end_lease(call, with_notes(root_cause, losses or [damage]))
        if not self._options.recover:
            message = f"An earlier call failed, and this world has recover=False. {RESTART}\n{headline(root_cause)}"
            self._enter(group_states.on_loss(self.state, RayparError(message)))

    async def _revoke(self, leased: Leased, caller: str) -> None:
        """Take the lease away without its holder's help: that may be busy, or gone."""
        if caller != leased.holder:
            await self._wait_for_promised_calls(leased)
        timeout = self._options.collective_timeout
        paused = await self.group.ask(Pause(), timeout)
        last = _last_started(leased.lease, paused.values())
        async with self._diagnosing:
            if not isinstance(self.state, Leased) or self.group.first_death.done():
                return
            if silent := self.group.absent_from(paused):
                frozen = await self._frozen(silent, timeout)
                await self._fail(last, frozen, with_output=False)
                await self._raise_if_broken()
                raise frozen
            self._enter(group_states.on_revoke(self.state, last))
            self.history.end_lease(last)
            self.group.tell(Limit(last.number))
        if last.number:
            await self._wait_for_last_call(last)
        self._enter(group_states.on_last_call_ended(self.state))

    async def _wait_for_promised_calls(self, leased: Leased) -> None:
        """Let the holder make the calls that it was promised, unless it is too slow."""
        started = 0
        active_at = leased.granted_at

        async def has_had_its_chance() -> bool:
            nonlocal started, active_at
            if not isinstance(self.state, Leased) or time.monotonic() - active_at > CLAIM_SECONDS:
                return True
            heartbeats = (await self._ask_all(Ping())).values()
            latest = _last_started(leased.lease, heartbeats).number
            if latest > started or any(heartbeat.running for heartbeat in heartbeats):
                started = latest
                active_at = time.monotonic()
            return latest >= leased.calls

        await wait_until_async(has_had_its_chance, math.inf, self._options.heartbeat_seconds)

    async def _wait_for_last_call(self, last: CallId) -> None:
        """Wait until the old holder's last call has ended.

        Its caller may be gone, so it is polled from here too. Ranks that have left it are not asked again.
        """
        began = time.monotonic()

        async def has_ended() -> bool:
            unfinished = [
                rank for rank, heartbeat in enumerate(self.group.heartbeats()) if not heartbeat.has_left(last)
            ]
            answers = await self.group.ask(Ping(), self.group.answer_seconds(), unfinished)
            if time.monotonic() - began > SEND_SECONDS and any(answer.call != last for answer in answers.values()):
                await self.cancel(last)
            report = await self.poll(last, suspect=False, with_output=False)
            if report.stopped and time.monotonic() - max(began, self._held_at) > ABSENT_SECONDS:
                await self.cancel(last)
            return report.finished

        await wait_until_async(has_ended, math.inf, max(0.25, self._options.heartbeat_seconds))

    async def _on_death(self) -> None:
        """Wait for a rank's death, stop the others, and make the error that says so."""
        group = self.group
        rank, error = await asyncio.shield(group.first_death)
        self._enter(group_states.on_abort(self.state))
        if rank in group.given_up:
            earlier = self.history.latest_root_cause(since_lease=self._last_lease - 1)
            self._enter(group_states.on_loss(self.state, self._causes.given_up(rank, group.given_up[rank], earlier)))
            return
        stopping = group.ask(Abort(abort.STOP_SECONDS, with_output=True), group.answer_seconds())
        stopped, output = await asyncio.gather(stopping, group.processes.last_output(rank))
        group.tell(Abort(abort.STOP_SECONDS, communicators=True, with_output=True))  # Else their kernels spin on.
        # The death outranks what recover=False made of the lost connections that it caused.
        died = self._causes.died(rank, error, output)
        vars(died)["used_link"] = any(dump.used_link and dump.failure for dump in stopped.values())
        self._enter(group_states.on_loss(self.state, died, outranks=True))

    def _give_up_frozen(self, seconds: float) -> None:
        """In a world that heals, kill the ranks that are silent.

        One may have frozen a little after the wait of `seconds` began.
        """
        for rank, silence in self.group.silences().items() if self._options.heals else ():
            if silence > seconds / 2:
                self.group.give_up(rank, f"it has shown no sign of life for {silence:.0f} s")

    async def _wait_for_death_handler(self) -> None:
        if self.group.first_death.done():
            await asyncio.wait([self._death_handler])

    async def _raise_if_broken(self) -> None:
        await self._wait_for_death_handler()
        if isinstance(self.state, Broken):
            raise self.state.error.with_traceback(None)

    async def _ask_all(self, command: Command[A], seconds: float | None = None) -> dict[int, A]:
        """Return every rank's answer to a command, or raise for those that give none."""
        seconds = self._options.collective_timeout if seconds is None else seconds
        answers = await self.group.ask(command, seconds)
        self._give_up_frozen(self._options.collective_timeout)
        await self._raise_if_broken()
        if silent := self.group.absent_from(answers):
            raise await self._frozen(silent, seconds)
        return answers

    async def _frozen(self, ranks: Collection[int], seconds: float) -> RayparError:
        what = f"It has shown no sign of life for {seconds:g} s."
        return self._causes.timed_out(what, await self.group.stacks(ranks, 0.1), f"If it stays so: {RESTART}")

    def _enter(self, state: GroupState) -> None:
        if state != self.state:
            log.info("The worker group is %s", group_states.describe(state))
        self.state = state


def _of_call(call: CallId, snapshots: dict[int, RecorderDump]) -> dict[int, RecorderDump]:
    return {rank: dump for rank, dump in snapshots.items() if dump.call == call}


def _last_started(lease: int, heartbeats: Iterable[Heartbeat]) -> CallId:
    """The last call of the lease that any of these ranks has started. Its number is 0 if there is none."""
    return max(
        [
            CallId(lease, 0),
            *(heartbeat.call for heartbeat in heartbeats if heartbeat.call and heartbeat.call.lease == lease),
        ]
    )
