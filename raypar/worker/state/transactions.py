"""Following what calls do to a rank's stateful objects, and the upkeep that stores and restores those."""

from __future__ import annotations

import contextlib
import gc
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from raypar.data import loaders
from raypar.errors import CheckpointError, UsageError
from raypar.nn.shards import deferred_reads, write_counts
from raypar.nn.weights import saver
from raypar.protocol.calls import Access, CallId, Change, Drop, Restore, Spawn, StartStream, StepStream, Task
from raypar.protocol.refs import Actor
from raypar.protocol.state import PlansUpkeep, ReplayStep, RestorePlan, SnapshotPart, Stuck
from raypar.rank.marks import StatefulMark, stateful_of
from raypar.rpc import actors
from raypar.util.sources import imported_libraries
from raypar.worker.contexts import Contexts
from raypar.worker.spawned import SpawnedObjects
from raypar.worker.state import rng_and_modes, snapshots, weight_blocks
from raypar.worker.state.digests import is_rounding
from raypar.worker.state.relayout import Baseline
from raypar.worker.state.snapshots import ConstructorInputs, SnapshotReader, TrackedObject
from raypar.worker.state.stateful_object import RankObjects, StatefulObject


class _Before(NamedTuple):
    """How things stood as the latest call began."""

    changed_in: CallId | None
    rng_state: bytes
    save: Any
    writes: write_counts.WriteCounts


class RankTransactions:
    """Follows each call on one rank, and takes the snapshots and makes the restores that the coordinator plans."""

    def __init__(
        self, objects: SpawnedObjects, contexts: Contexts, coordinator: Actor[PlansUpkeep], group: int
    ) -> None:
        self.links_tried: set[str] = set()
        self.stuck: Stuck | None = None  # Where the latest restore is, or has failed.
        self._objects = objects
        self._contexts = contexts
        self._me = contexts.root
        self._journal = self._me.process.journal
        self._coordinator = coordinator
        self._group = group
        self._surroundings = RankObjects(contexts)
        self._stateful = self._surroundings.objects
        self._kept: dict[str, TrackedObject] = {}
        self._streams: set[str] = set()  # The open ones that use stateful objects.
        self._changed_in: CallId | None = None
        self._rng_state = b""  # As the last call that succeeded here left it.
        self._before = _Before(None, b"", None, write_counts.counts())
        self._harmless: CallId | None = None  # The latest call, if it has changed nothing but the generators and modes.
        self._written: set[str] = set()  # The objects that the latest call which may write has changed.
        self._written_in: CallId | None = None
        self._birth = b""  # The generators, as the latest constructor began.
        self._has_rounded = False  # In the running restore.
        loaders.watch()

    def changed_in(self, last_failed: CallId | None) -> CallId | None:
        """The latest call that may have changed the state in a way that only a restore can undo."""
        return self._before.changed_in if self._harmless and self._harmless == last_failed else self._changed_in

    def begin(self, call: CallId, task: Task, last_failed: CallId | None) -> None:
        """Before a call: undo a harmless failure of the last one, and note how things stand."""
        if self._harmless and self._harmless == last_failed:
            self._changed_in, self._rng_state = self._before.changed_in, self._before.rng_state
            if self._stateful and self._rng_state:
                rng_and_modes.write(self._rng_state, self._contexts, self._stateful)
        self._harmless = None
        self._before = _Before(self._changed_in, self._rng_state, saver.unsettled(), write_counts.counts())
        self._journal.has_read, self._journal.extras, self._journal.commits = False, None, None
        self._journal.may_be_replayed = task.access is Access.WRITE or isinstance(task.action, Restore)
        if task.access is Access.WRITE:
            self._changed_in = call
        self._note_stream(task)

    def before_constructor(self) -> None:
        """Note what a stateful object's constructor starts from, so that it can run again alike."""
        self._birth = rng_and_modes.read_generators(self._me)
        self._journal.may_be_replayed = True
        self._journal.extras, self._journal.commits = [], self._journal.commits or {}

    def end(self, call: CallId, task: Task) -> Change | None:
        """Return what a call that has succeeded here has changed. Raises if it has done what cannot be undone or repeated."""
        spawned = self._adopt(task.action.key) if isinstance(task.action, Spawn) else None
        if isinstance(task.action, Restore) or (not self._stateful and not task.access):
            return None
        change = self._after_write() if task.access is Access.WRITE else Change()
        if task.access is Access.READ and (path := self._changed_by_reading(call)):
            raise UsageError(f"{task.name} is marked readonly, but changed {path}. That is undone. Remove the mark.")
        if not spawned and (task.access is not Access.WRITE or self._is_unchanged()):
            self._harmless = call
        self._rng_state = rng_and_modes.read(self._contexts, self._stateful)
        # A replay draws the same numbers, but does not save again.
        is_replayed = task.access is Access.WRITE and saver.unsettled() == self._before.save
        changed = self._rng_state if not is_replayed and self._rng_state != self._before.rng_state else b""
        is_in_stream = task.access and isinstance(task.action, StartStream | StepStream | Drop)
        if not (task.access is Access.WRITE or spawned or changed or is_in_stream):
            return None
        self._changed_in = call
        return change._replace(rng_state=changed, used_link=self._me.process.groups.used_link, spawned=spawned)

    def fail(self, call: CallId, task: Task) -> None:
        """Note a call that has raised.

        A call that has changed nothing, or only drawn from the generators, is spared a restore.
        """
        if isinstance(task.action, Restore) or self._harmless == call:
            return
        if isinstance(task.action, Spawn):
            self._stateful.pop(task.action.key, None)
            self._kept.pop(task.action.key, None)
        try:
            if task.access is Access.WRITE and self._written_in != call:
                self._after_write()
            is_unchanged = self._is_unchanged() if task.access is Access.WRITE else self._changed_in != call
            if is_unchanged and not (task.access is Access.READ and self._changed_by_reading(call)):
                self._harmless = call
        except Exception:  # Such as a CUDA error. The call's own is the one to report.
            self._changed_in = call

    def holds(self, key: str) -> bool:
        """Whether `key` is a stateful object. A dropped one is kept until the next snapshot, since a replay may use it."""
        return key in self._stateful

    def lacks(self) -> set[str]:
        """The objects that are here, but must be built again before they can be restored."""
        return {key for key, stateful in self._stateful.items() if stateful.must_be_rebuilt or key not in self._kept}

    def take_snapshot(self) -> SnapshotPart:
        modules = imported_libraries() if self._me.rank == 0 else []
        plan = actors.get(
            actors.call(self._coordinator, PlansUpkeep.plan_snapshot, self._group, self._me.rank, modules)
        )
        self._release(self._stateful.keys() - set(plan.keys))
        self._rng_state = rng_and_modes.read(self._contexts, self._stateful)
        return snapshots.take({key: self._kept[key] for key in plan.keys}, self._rng_state, plan, self._me)

    def restore(self, perform: Callable[[Task], None]) -> bool:
        """Run the constructors that are due, load the snapshot, and replay the log.

        Returns whether the state has come back in every bit.
        """
        plan = actors.get(actors.call(self._coordinator, PlansUpkeep.plan_restore, self._group, self._me.rank))
        self._me.process.replay.set()
        self._has_rounded, self.stuck = False, None
        try:
            while self._streams:
                self._objects.drop(self._streams.pop(), collect=False)
            self._release({key for key in self._stateful if plan.objects.get(key, True)})
            for name, task in plan.links.items():
                self.links_tried.add(name)
                with contextlib.suppress(OSError, RuntimeError):  # Its store may have closed with the other world.
                    perform(task)
            if plan.objects:
                self._load(plan, perform)
            for number, step in enumerate(plan.steps, 1):
                self._replay(step, f"call {number} of {len(plan.steps)} since the last snapshot", perform)
            self._release(self._stateful.keys() & plan.drop)
            for key in plan.drop:
                self._objects.drop(key, collect=False)
            for stateful in self._stateful.values() if plan.steps or plan.drop else ():
                stateful.reread()
        finally:
            self._me.process.replay.clear()
        self.stuck = None
        self._rng_state = rng_and_modes.read(self._contexts, self._stateful)
        return not self._has_rounded

    def _after_write(self) -> Change:
        """Take all objects' digests after a call that may have written."""
        earlier, self._written = self._written, set(self._stateful)  # Until each has been read.
        self._written_in = self._changed_in
        found = {key: stateful.after_write() for key, stateful in self._stateful.items()}
        self._written = {key for key, (_, has_changed) in found.items() if has_changed}
        readings = [stateful.reading for stateful in self._stateful.values()]
        return Change(
            digests=pickle.dumps({key: digests for key, (digests, _) in found.items()}),
            # If the objects of the call before are lost, that is not replayed, and so draws nothing.
            rng_state_before=self._before.rng_state if len(found) > 1 and self._written != earlier else b"",
            is_replayable=not self._journal.has_read
            and not any(stateful.has_lost_weights for stateful in self._stateful.values()),
            awaits_backward=any(reading.awaits_backward for reading in readings),
        )

    def _is_unchanged(self) -> bool:
        """Whether the latest call is certain to have changed no object."""
        now, before = write_counts.counts(), self._before.writes
        readings = [stateful.reading for stateful in self._stateful.values()]
        may_be_missed = now.data_reads != before.data_reads and any(reading.samples_weights for reading in readings)
        is_seen = all(reading.is_whole for reading in readings) and not may_be_missed
        return is_seen and not self._written and now.optimizer_steps == before.optimizer_steps

    def _changed_by_reading(self, call: CallId) -> str | None:
        """Name the attribute that a readonly call has changed, if any."""
        earlier, self._changed_in = self._changed_in, call  # Until all are known to be unchanged.
        may_be_unversioned = write_counts.counts().data_reads != self._before.writes.data_reads
        for stateful in self._stateful.values():
            if attribute := stateful.after_read(with_values=may_be_unversioned):
                return f"{stateful.title}.{attribute}"
        self._changed_in = earlier
        return None

    def _load(self, plan: RestorePlan, perform: Callable[[Task], Any]) -> None:
        """Bring every object to the state in the snapshot, and check its digests."""
        snapshot = SnapshotReader(plan, self._me)
        saved = snapshot.index(snapshot.source).objects
        for key, task in plan.objects.items():
            self.stuck = Stuck(frozenset([key]), "its constructor")
            if task is not None:
                self._build(key, task, snapshot if key in saved else None, perform)
            if key in plan.arguments and key in saved:  # A later constructor may read it.
                with contextlib.suppress(CheckpointError):  # It may point to an object that is yet to be built.
                    snapshot.load(key, self._kept[key])
                self._stateful[key].must_be_rebuilt = False
        for key in (key for key in plan.objects if key in saved):
            self.stuck = Stuck(frozenset([key]), "its snapshot")
            snapshot.load(key, self._kept[key])
        for key in (key for key in plan.objects if key in saved):
            self.stuck = Stuck(frozenset([key]), "its snapshot")
            if (differing := self._stateful[key].replayed(saved[key].digests)) and snapshot.old is None:
                raise CheckpointError(
                    f"{self._stateful[key].title}.{min(differing)[0]} has not come back as it was stored."
                )
        self.stuck = None
        if snapshot.old is None:
            rng_and_modes.write(snapshot.index(snapshot.source).rng_state, self._contexts, self._stateful)
        else:
            rng_and_modes.carry(
                [snapshot.index(rank).rng_state for rank in snapshot.ranks],
                snapshot.source,
                snapshot.old,
                self._contexts,
            )

    def _build(self, key: str, task: Task, snapshot: SnapshotReader | None, perform: Callable[[Task], Any]) -> None:
        """Run an object's constructor again.

        The constructor draws the same numbers as at first, and reads no weights that are about to be overwritten.
        """
        saved = None if snapshot is None else snapshot.index(snapshot.source).objects[key]
        birth = None if saved is None else saved.birth
        if snapshot and birth and birth.generators:
            if snapshot.old is None:
                rng_and_modes.write_generators(birth.generators, self._me)
            else:
                everyones = [snapshot.index(rank).objects[key].birth.generators for rank in snapshot.ranks]
                rng_and_modes.carry_generators(everyones, snapshot.source, snapshot.old, self._me, {})
        self._journal.known = None if not birth or birth.extras is None else list(birth.extras)
        self._journal.commits = dict(birth.commits) if birth else None
        try:
            with deferred_reads.deferring() as weights:
                perform(task)
        finally:
            self._journal.known = None
        self._adopt(key)
        overwritten = []
        if saved is not None:
            (stateful := self._stateful[key]).loose |= saved.loose
            if saved.loose:
                stateful.reread()
            overwritten = [parameter for root in stateful.roots for parameter in root.parameters()]
        weights.read_all_but(overwritten)

    def _replay(self, step: ReplayStep, which: str, perform: Callable[[Task], None]) -> None:
        """Run one call of the log again, and raise unless it leaves the digests that it left at first."""
        where = f"the replay of {step.task.name}, {which}" if step.task else which
        self.stuck = Stuck(step.objects, where)
        steps = write_counts.counts().optimizer_steps
        if step.rng_state_before:
            rng_and_modes.write(step.rng_state_before, self._contexts, {})
        if step.task is not None:
            self._note_stream(step.task)
            perform(step.task)
        steps = write_counts.counts().optimizer_steps - steps
        committed = pickle.loads(step.digests) if step.digests else {}
        for key in committed.keys() & self._stateful.keys():
            self.stuck = Stuck(frozenset([key]), where)
            differing = self._stateful[key].replayed(committed[key])
            tensors = [(old, new) for old, new in differing.values() if old and new and old.values != new.values]
            self._has_rounded |= bool(tensors) and all(is_rounding(old, new, steps) for old, new in tensors)
            if differing and not self._has_rounded:
                raise CheckpointError(
                    f"{self._stateful[key].title}.{min(differing)[0]} has come out differently. The call depends on "
                    "something that has changed since, such as a file. Pass that as an argument, or use stateful(every=1)."
                )
        if step.rng_state:
            rng_and_modes.write(step.rng_state, self._contexts, self._stateful)

    def _adopt(self, key: str) -> StatefulMark | None:
        """Begin to track an object that has just been built, if its class is marked stateful."""
        instance = self._objects.get(key)
        if mark := stateful_of(type(instance)):
            stateful = StatefulObject(key, instance, mark, self._surroundings)
            survey, extras = stateful.reread(), self._journal.extras
            scope = stateful.scope(survey, weight_blocks.covered_by(weight_blocks.states_in(survey)))
            birth = ConstructorInputs(self._birth, extras, self._journal.commits or {})
            self._kept[key] = TrackedObject(stateful, birth, Baseline(stateful, scope, bool(extras)))
        self._birth, self._journal.extras, self._journal.commits = b"", None, None
        return mark

    def _release(self, keys: set[str]) -> None:
        for key in keys:
            del self._stateful[key]
            self._kept.pop(key, None)
            self._objects.drop(key, collect=False)
        if keys:
            gc.collect()

    def _note_stream(self, task: Task) -> None:
        if task.access and isinstance(task.action, StartStream):
            self._streams.add(task.action.key)
        elif isinstance(task.action, Drop):
            self._streams.discard(task.action.key)
