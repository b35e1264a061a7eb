"""Running calls on a rank, in its main thread, where a signal can interrupt even a sleep."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import os
import time
import traceback
from collections.abc import Iterator
from typing import Any

from ray import cloudpickle

import raypar
from raypar.cluster import codec
from raypar.cluster.gate import Gate
from raypar.cluster.output import Capture
from raypar.cluster.protocol import Failure, Outcome, Reply, Task, Ticket, Verb
from raypar.errors import UsageError, describe_exception, pickle_exception
from raypar.rank import marks
from raypar.rank.context import Rank
from raypar.rank.repair import Repairs
from raypar.rank.state import set_current
from raypar.rank.steps import Steps

_END = object()
_HIDDEN = (os.path.dirname(raypar.__file__) + os.sep, "<frozen runpy>")


class Executor:
    def __init__(self, root: Rank, capture: Capture) -> None:
        self.gate = Gate(Executor._perform.__code__)
        self.capture = capture
        self.device = root.device
        self.groups = root._process.groups
        self.failure: tuple[Ticket, Failure] | None = None
        self._process = root._process
        self._contexts = {str(root._geometry): root}
        self._objects: dict[str, Any] = {}
        self._repairs = Repairs()
        self._generation = self.groups.fabric and self.groups.fabric.generation
        set_current(root)

    def execute(self, ticket: Ticket, task: Task) -> Reply:
        if not self.gate.enter(ticket):
            return Reply(Outcome.REFUSED)
        try:
            outcome, value = self._attempt(ticket, task)
            balance = self._generation.journal.balance if self._generation else 0
            return Reply(outcome, value, balance, () if outcome is Outcome.FAILED else self.capture.take())
        finally:
            self.gate.leave()

    def _attempt(self, ticket: Ticket, task: Task) -> tuple[Outcome, Any]:
        try:
            self._prepare(ticket)
            value = self._perform(task)
            if self._generation and self._generation.fault:
                self._generation.check()  # The program caught the abort, but its tensors are undefined all the same.
        except BaseException as error:
            self.failure = ticket, self._describe(error)
            return Outcome.FAILED, None
        if value is _END:
            return Outcome.EXHAUSTED, None
        try:
            return Outcome.RETURNED, codec.encode(value) if task.wants_result else None
        except Exception as error:
            return Outcome.UNSENDABLE, f"{type(value).__name__} ({describe_exception(error)})"

    def _prepare(self, ticket: Ticket) -> None:
        self.groups.restore()
        if self.groups.fabric is not None:
            recovered = self._generation is not self.groups.fabric.generation
            self._generation = self.groups.fabric.generation
            self._generation.journal.begin_call(str(ticket))
            if recovered:
                self._repairs.after_failure()

    def _perform(self, task: Task) -> Any:
        """Everything under this frame may be interrupted."""
        if task.layout not in self._contexts:
            self._contexts[task.layout] = Rank(self._process, raypar.Layout.parse(task.layout))
        set_current(self._contexts[task.layout])
        if task.verb is Verb.NOTHING:
            return _END
        if task.verb is Verb.DROP:
            return self._drop(task.target)
        if task.verb is Verb.STEP:
            return self._step(task.target)
        value = self._call(task)
        if task.verb is Verb.CALL:
            if inspect.isgenerator(value):
                raise UsageError("This is a generator. Call it through .stream(...), which yields each of its steps.")
            return value
        assert task.keep_as is not None
        if task.verb is Verb.SPAWN:
            self._objects[task.keep_as] = value
            return marks.methods_of(value) if task.wants_result else None
        if not isinstance(value, Iterator):
            raise UsageError(f"stream needs a generator, but this returned a {type(value).__name__}. Use a plain call.")
        self._objects[task.keep_as] = Steps(value, self._process.device.type)
        return self._step(task.keep_as)

    def _call(self, task: Task) -> Any:
        def resolve(kind: str, key: Any) -> Any:
            return self._object(key) if kind == "handle" else codec.decode(task.own[key], resolve)

        function, args, kwargs = codec.decode(task.common, resolve)
        if task.target is not None:
            function = getattr(self._object(task.target), function)
        value = function(*map(codec.fetch, args), **{name: codec.fetch(each) for name, each in kwargs.items()})
        return asyncio.run(value) if inspect.iscoroutine(value) else value

    def _step(self, key: str | None) -> Any:
        return self._object(key).advance(lambda: _END)

    def _drop(self, key: str | None) -> None:
        dropped = self._objects.pop(key or "", None)
        if isinstance(dropped, Steps):
            dropped.close()
        elif dropped is not None:
            del dropped
            gc.collect()  # Models are full of cycles, and their memory is wanted now.

    def _object(self, key: str | None) -> Any:
        if key not in self._objects:
            raise UsageError("This object or stream is gone: a restart ended it, or could not build it again.")
        return self._objects[key]

    def _describe(self, error: BaseException) -> Failure:
        at, own = time.time(), not self.gate.interrupted and not (self._generation and self._generation.fault)
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HIDDEN)]
        packed = pickle_exception(error, cloudpickle.dumps) if own else None
        with contextlib.suppress(RuntimeError):
            traceback.clear_frames(error.__traceback__)  # After an out-of-memory error, its locals hold the memory.
        return Failure(at, own, describe_exception(error), "".join(report.format()), packed)
