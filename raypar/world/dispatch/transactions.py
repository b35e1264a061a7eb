"""Running a job until it counts: the upkeep before it, its commit, and running it again after a death."""

from __future__ import annotations

import copy
import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import ray

from raypar.errors import CollectiveMismatch, RankDied, RankError, RayparError, UsageError
from raypar.layout.geometry import Geometry
from raypar.layout.model import Layout
from raypar.protocol.calls import Access, Drop, Restore, Spawn, Task, Upkeep
from raypar.protocol.leases import Lease
from raypar.protocol.registry import Recipe
from raypar.protocol.startup import RankInfo
from raypar.protocol.state import LogEntry, Receipt, Verdict
from raypar.util.messages import headline
from raypar.world.coordinator_client import CoordinatorClient, Tick, no_tick
from raypar.world.dispatch.call import result_in
from raypar.world.dispatch.job import Job
from raypar.world.dispatch.runner import CallRunner, FinishedCall
from raypar.world.dispatch.shape import Shape
from raypar.world.display.echo import Echo, Silence
from raypar.world.reports import ReportFilter, Reports

MOST_DEATHS = 2  # In one call. It may well be what kills the rank.
MOST_UPKEEP_DEATHS = 5  # In the restores and snapshots around one call.

log = logging.getLogger(__name__)


class CallerTransactions:
    """Runs jobs under a lease, and commits those that change state. A call that changes no state passes straight through."""

    def __init__(self, client: CoordinatorClient, infos: Sequence[RankInfo]) -> None:
        self.infos = infos
        self.shape = _shape_of(client.options.layout)
        self.reports = Reports()
        self.calls = 1  # How many the next lease is to be good for.
        self._client = client
        self._runner = CallRunner(client)
        self._echo = Echo()
        self._lease: Lease | None = None
        self._leased = self.shape  # The layout of that lease's ranks. Another thread may hear of a later one.
        self._upkeep: Upkeep | None = None  # What is due under that lease.
        self._upkeep_deaths = 0
        self._uncommitted = False  # The ranks may be ahead of the last commit. Only a new lease sorts that out.

    def learn(self, layout: Geometry, infos: Sequence[RankInfo]) -> None:
        """Take note of the layout and the ranks that the coordinator has last reported."""
        self.infos = infos or self.infos
        if infos and layout != self._client.options.layout:
            self.shape = _shape_of(layout)
            self._client.options = dataclasses.replace(self._client.options, layout=layout, min_dp=1)

    def run(self, job: Job, tick: Tick = no_tick) -> Any:
        """Run a job until it counts, or raise.

        Returns the call's result. That is made before a change counts, since joining it may raise.
        """
        deaths = self._upkeep_deaths = 0
        sink = ReportFilter(self.reports, job.sink or self._echo)
        while True:
            sink.begin_run()
            tasks = self._tasks_of(job, tick)
            self._uncommitted = True
            try:
                finished = self._runner.run(tasks, tick, sink)
            except RankDied as error:
                if not (job.repeatable and self._client.options.heals) or vars(error).get("used_link"):
                    raise
                if (deaths := deaths + 1) == MOST_DEATHS:
                    error.add_note(f"{job.name} has lost a rank twice running, so it is not tried again.")
                    raise
                log.warning("%s will run again: %s", job.name, headline(error))
                continue
            if finished is None:
                continue
            has_changed = self._uncommitted = any(reply.change for reply in finished.replies)
            result = job.result_of(finished.replies)
            if not has_changed or self._commit(job, tasks, finished, tick):
                job.release()
                return result

    def resize(self, layout: Geometry) -> None:
        with self._client.after_saves():
            self._resize(layout)

    def _resize(self, layout: Geometry) -> None:
        self._upkeep_deaths = 0
        for _ in range(MOST_UPKEEP_DEATHS):
            try:
                self._catch_up(no_tick)
                self._client.resize(layout, no_tick)
            except RankDied:
                if not self._client.options.heals:
                    raise
            self._runner.release()
            try:
                if self._catch_up(no_tick).layout == layout:
                    return
            except (RankError, UsageError) as error:
                self._catch_up(no_tick)
                error.__notes__ = [f"The world could not become {layout}, and goes on as {self.shape.text}."]
                raise
        raise RayparError(f"The world is still {self.shape.text}: each try at {layout} was cut short by a failure.")

    def _tasks_of(self, job: Job, tick: Tick) -> Sequence[Task]:
        """Return a job's tasks, once a lease is held under which no upkeep is due.

        Under a lease with no upkeep due. An old lease may be over, so only a new one is reason to refuse a call.
        """
        earlier = self._lease
        lease = self._catch_up(tick)
        try:
            tasks = job.tasks.under(self._leased)
            if lease.gone and not isinstance(tasks[0].action, Drop) and (lost := job.objects & lease.gone.keys()):
                raise copy.copy(lease.gone[min(lost)])
        except (RankDied, UsageError):
            if lease is not earlier:
                raise
            self._runner.release()
            return self._tasks_of(job, tick)
        return tasks

    def _catch_up(self, tick: Tick) -> Lease:
        """Hold a lease under which no upkeep is due."""
        while True:
            if self._uncommitted:
                self._runner.release()
                self._uncommitted = False
            lease = self._runner.lease(tick, self.calls)
            if lease is not self._lease:
                self.learn(lease.layout, lease.infos)
                self._leased = self.shape if self.shape.layout._plain() == lease.layout else _shape_of(lease.layout)
                self._upkeep = lease.upkeep
                self._lease = lease
            if self._upkeep is None:
                return lease
            try:
                self._keep_up(self._upkeep, tick)
            except (RankDied, RankError, CollectiveMismatch) as error:
                if not self._may_try_again(error):
                    raise

    def _may_try_again(self, error: RayparError) -> bool:
        """Whether to go on after a snapshot or a restore has failed in this way."""
        if isinstance(error, RankDied) or isinstance(
            error.__cause__, ray.exceptions.RayError
        ):  # Or a snapshot store has died.
            self._upkeep_deaths += 1
            can_go_on = self._client.options.heals or not isinstance(error, RankDied)
            return can_go_on and self._upkeep_deaths < MOST_UPKEEP_DEATHS
        if not isinstance(self._upkeep, Restore):
            return False
        rank = error.rank if isinstance(error, RankError) else min(vars(error)["ranks"], default=0)
        why = str(error.__cause__) if isinstance(error.__cause__, RayparError) else headline(error)
        return self._client.restore_failed(rank, why, getattr(error.__cause__, "is_unmappable", False))

    def _keep_up(self, upkeep: Upkeep, tick: Tick) -> None:
        """Run a snapshot or a restore on the ranks, and commit it."""
        restores = isinstance(upkeep, Restore)
        name, access = ("restore", Access.WRITE) if restores else ("snapshot", Access.NONE)
        task = Task(name, self._leased.text, upkeep, wants_result=True, access=access)
        self._uncommitted = True
        try:
            finished = self._runner.run([task] * self._leased.size, tick, Silence())
        except RankError as error:
            if not restores and isinstance(error.__cause__, UsageError):
                raise UsageError(f"{error.__cause__} (Found on rank {error.rank}.)") from None
            if restores:
                error.add_note("This happened as the stateful objects were restored. The next call will try again.")
            raise
        if finished is not None:
            self._note(self._client.commit_upkeep(finished.call, [result_in(reply) for reply in finished.replies]))
            log.info("The %s took %.2f s", name, time.monotonic() - finished.sent_at)

    def _commit(self, job: Job, tasks: Sequence[Task], finished: FinishedCall, tick: Tick) -> bool:
        """Commit a call that has changed state. Returns False if the call has been undone, and is to run again."""
        entry = self._entry(job, tasks, finished)
        tick()
        verdict = self._note(self._client.commit(entry))
        while verdict is Verdict.PENDING:
            self._catch_up(tick)
            receipt = self._client.verdict(entry.caller, entry.call)
            verdict = receipt.verdict
            self._uncommitted |= verdict is Verdict.PENDING
        if verdict is Verdict.ACCEPTED or not (entry.access is Access.WRITE or entry.spawned or job.repeatable):
            return True
        if job.repeatable and not any(reply.change and reply.change.used_link for reply in finished.replies):
            return False
        reason = "the ranks were restored before it was committed"
        raise RankDied(f"{job.name} has been undone, and cannot run again: {reason}.", node="", reason=reason)

    def _note(self, receipt: Receipt) -> Verdict:
        self._upkeep = receipt.upkeep
        self._uncommitted = receipt.verdict is Verdict.REFUSED
        return receipt.verdict

    def _entry(self, job: Job, tasks: Sequence[Task], finished: FinishedCall) -> LogEntry:
        """Make the log's entry for a call that has succeeded."""
        changes = {rank: reply.change for rank, reply in enumerate(finished.replies) if reply.change}
        first = tasks[0]
        rng_state = {rank: change.rng_state for rank, change in changes.items() if change.rng_state}
        seconds = time.monotonic() - finished.sent_at
        entry = LogEntry(
            finished.call, self._runner.name, first.access, job.objects, (), None, rng_state, job.stream, seconds
        )
        if isinstance(first.action, Spawn):
            mark = changes[0].spawned if 0 in changes else None
            return entry._replace(
                spawned=mark and (first.action.key, dataclasses.replace(self.recipe(job), stateful=mark))
            )
        is_needed = first.access is Access.WRITE or (first.access and job.stream)
        if not (is_needed and job.replayable) or any(
            change.used_link or not change.is_replayable for change in changes.values()
        ):
            return entry
        portable = job.tasks.portable() if self._client.options.on_death == "shrink" else None
        if portable is None and self._client.options.on_death == "shrink":
            return entry
        return entry._replace(
            tasks=tasks,
            portable=portable,
            size=job.size
            + sum(
                len(change.rng_state) + len(change.digests) + len(change.rng_state_before)
                for change in changes.values()
            ),
            digests={rank: change.digests for rank, change in changes.items()},
            rng_state_before={
                rank: change.rng_state_before for rank, change in changes.items() if change.rng_state_before
            },
            awaits_backward=any(change.awaits_backward for change in changes.values()),
        )

    def recipe(self, job: Job) -> Recipe:
        """Return how to build again the object that this job has spawned."""
        return Recipe(
            job.name,
            job.tasks.under(self._leased),
            job.objects,
            self._leased.layout._plain(),
            portable=job.tasks.portable(),
        )


def _shape_of(layout: Geometry) -> Shape:
    return Shape(Layout(**layout._changed()))
