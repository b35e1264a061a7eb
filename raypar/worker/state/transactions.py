"""Following what calls do to a rank's stateful objects, and the upkeep that stores and restores those."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Hashable
from typing import Any

from raypar.errors import UsageError
from raypar.nn.core import unread
from raypar.protocol.calls import Access, CallId, Change, Drop, Spawn, StartStream, StepStream, Task
from raypar.protocol.refs import Actor
from raypar.protocol.state import Part, PlansUpkeep, RestorePlan
from raypar.rank.marks import Stateful, stateful_of
from raypar.rpc import actors
from raypar.sources import imported_libraries
from raypar.worker.contexts import Contexts
from raypar.worker.objects import Objects
from raypar.worker.state import ambient, snapshots
from raypar.worker.state.attributes import Attributes
from raypar.worker.state.chunks import Chunks


class Transactions:
    def __init__(self, objects: Objects, contexts: Contexts, coordinator: Actor[PlansUpkeep], group: int) -> None:
        self.changed_in: CallId | None = None
        self.links_tried: set[str] = set()
        self._objects = objects
        self._contexts = contexts
        self._me = contexts.root
        self._chunks = Chunks.of_this_process()
        self._coordinator = coordinator
        self._group = group
        self._stateful: dict[str, Attributes] = {}
        self._streams: set[str] = set()  # The open ones that use stateful objects.
        self._ambient = b""  # As the last call that succeeded here left it.
        self._fingerprints: dict[str, dict[str, Hashable]] = {}  # As a read-only call began.

    def begin(self, call: CallId, task: Task) -> None:
        if task.access is Access.WRITE:
            self.changed_in = call
        elif task.access is Access.READ:
            self._fingerprints = {key: each.fingerprint() for key, each in self._stateful.items()}
        self._note_stream(task)

    def end(self, call: CallId, task: Task) -> Change | None:
        """After a call that has succeeded on this rank. Raises if that has done what cannot be undone or repeated."""
        spawned = self._adopt(task.action.key) if isinstance(task.action, Spawn) else None
        if not self._stateful and not task.access:
            return None
        if task.access is Access.WRITE:
            self._require_same_structure()
        elif task.access is Access.READ and (path := self._changed_by_reading(call)):
            raise UsageError(f"{task.name} is marked readonly, but changed {path}. That is undone. Remove the mark.")
        before, self._ambient = self._ambient, ambient.read(self._contexts, self._stateful)
        changed = self._ambient if task.access is not Access.WRITE and self._ambient != before else b""
        is_in_stream = task.access and isinstance(task.action, StartStream | StepStream | Drop)
        if not (task.access is Access.WRITE or spawned or changed or is_in_stream):
            return None
        self.changed_in = call
        return Change(changed, self._me._process.groups.used_link, spawned)

    def fail(self, call: CallId, task: Task) -> None:
        """What a call that is no transaction has drawn from the generators is put back, to spare a restore."""
        try:
            if task.access is Access.READ:
                self._changed_by_reading(call)
            if self._stateful and self._ambient and self.changed_in != call:
                ambient.write(self._ambient, self._contexts, self._stateful)
        except Exception:  # Such as a CUDA error. The call's own is the one to report.
            self.changed_in = call

    def holds(self, key: str) -> bool:
        """Such an object is let go only by a snapshot without it, since a replay may need it until then."""
        return key in self._stateful

    def take_snapshot(self) -> Part:
        modules = imported_libraries() if self._me.rank == 0 else []
        plan = actors.get(
            actors.call(self._coordinator, PlansUpkeep.plan_snapshot, self._group, self._me.rank, modules)
        )
        kept = {key: self._stateful[key] for key in plan.keys}
        self._ambient = ambient.read(self._contexts, kept)
        part = snapshots.take(kept, self._ambient, plan, self._chunks, self._me)
        self._release(self._stateful.keys() - kept.keys())
        return part

    def restore(self, perform: Callable[[Task], None]) -> None:
        plan = actors.get(actors.call(self._coordinator, PlansUpkeep.plan_restore, self._group, self._me.rank))
        self._me._process.replay.set()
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
            for step in plan.steps:
                if step.task is not None:
                    self._note_stream(step.task)
                    perform(step.task)
                if step.ambient:
                    ambient.write(step.ambient, self._contexts, self._stateful)
            for key in plan.drop:
                self._objects.drop(key, collect=False)
        finally:
            self._me._process.replay.clear()
        self._ambient = ambient.read(self._contexts, self._stateful)

    def lacks(self) -> set[str]:
        """The objects that are here, but must be built again before they can be restored."""
        return {key for key, each in self._stateful.items() if each.restructured()} if self.changed_in else set()

    def _load(self, plan: RestorePlan, perform: Callable[[Task], Any]) -> None:
        snapshot = snapshots.Restoring(plan, self._chunks, self._me)
        for key, task in plan.objects.items():
            if task is not None:
                self._build(key, task, perform)
            if key in plan.arguments and key in self._stateful:  # A later constructor may read its weights.
                snapshot.load_sharded(key, self._stateful[key])
        for key, each in self._stateful.items():
            snapshot.load_sharded(key, each)
            snapshot.load_rest(key, each)
        if snapshot.has_own_part:
            ambient.write(snapshot.own.ambient, self._contexts, self._stateful)
        else:
            ambient.write_common([each.ambient for each in snapshot.parts.values()], self._me)

    def _build(self, key: str, task: Task, perform: Callable[[Task], Any]) -> None:
        with unread.deferring() as weights:
            perform(task)
        self._adopt(key)
        named = self._stateful[key].parameters.values() if key in self._stateful else ()
        weights.read_all_but(each for parameters in named for each in parameters.values())

    def _adopt(self, key: str) -> Stateful | None:
        instance = self._objects.get(key)
        if mark := stateful_of(type(instance)):
            self._stateful[key] = Attributes(instance, mark, self._stateful)
        return mark

    def _release(self, keys: set[str]) -> None:
        for key in keys:
            del self._stateful[key]
            self._objects.drop(key, collect=False)
        if keys:
            gc.collect()

    def _note_stream(self, task: Task) -> None:
        if task.access and isinstance(task.action, StartStream):
            self._streams.add(task.action.key)
        elif isinstance(task.action, Drop):
            self._streams.discard(task.action.key)

    def _require_same_structure(self) -> None:
        for each in self._stateful.values():
            if path := each.restructured():
                raise UsageError(
                    f"This call has changed which parameters {each.name}.{path} has, or their shapes or types, so a "
                    "snapshot would not fit what the constructor builds. That is undone. Do it in the constructor."
                )

    def _changed_by_reading(self, call: CallId) -> str | None:
        fingerprints, self._fingerprints = self._fingerprints, {}
        for key, before in fingerprints.items():
            attributes = self._stateful[key]
            for path, now in attributes.fingerprint().items():
                if now != before[path]:
                    self.changed_in = call
                    return f"{attributes.name}.{path}"
        return None
