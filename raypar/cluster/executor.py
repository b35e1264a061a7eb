"""Running calls on a rank, in its main thread, where a signal can interrupt even a sleep."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
import time
import traceback
from collections.abc import Iterator
from types import CoroutineType, GeneratorType
from typing import Any

from ray import cloudpickle

import raypar
from raypar.cluster import codec
from raypar.cluster.functions import Loaded
from raypar.cluster.gate import Gate
from raypar.cluster.output import Capture
from raypar.cluster.protocol import Failure, Outcome, Reply, Task, Ticket, Verb, made
from raypar.cluster.tracing import Trace
from raypar.comm.generation import Generation
from raypar.comm.records import Aborted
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
        self._objects: dict[str | None, Any] = {}
        self._functions = Loaded()
        self._trace: Trace | None = None
        self._repairs = Repairs()
        self._generation = self.groups.fabric and self.groups.fabric.generation
        set_current(root)

    def execute(self, ticket: Ticket, task: Task) -> Reply:
        """On a few cores every line here is paid once per rank and call, so the usual case takes few."""
        if not self.gate.enter(ticket):
            return Reply(Outcome.REFUSED)
        try:
            trace, groups = self._trace, self.groups
            began = trace and time.monotonic()
            try:
                groups.restore()
                if groups.fabric is not None:
                    self._begin(ticket, groups.fabric.generation)
                value = self._perform(task)
                if (groups.links or (self._generation and self._generation.fault)) and (fault := self._fault()):
                    raise Aborted(fault)  # The program caught the abort, but its tensors are undefined all the same.
            except BaseException as error:
                self.failure, outcome, value = (ticket, self._describe(error)), Outcome.FAILED, None
            else:
                try:
                    outcome = Outcome.EXHAUSTED if value is _END else Outcome.RETURNED
                    value = codec.encode(value) if task.wants_result and value is not _END else None
                except Exception as error:
                    outcome, value = Outcome.UNSENDABLE, f"{type(value).__name__} ({describe_exception(error)})"
            generation = self._generation
            if generation and generation.aborted:
                outcome, value = Outcome.FAILED, None  # An aborted NCCL kernel raises nothing, and leaves garbage.
            if trace and began and self._trace is trace:
                trace.add_call(task.name or task.verb, outcome, began)
            output = () if outcome is Outcome.FAILED else self.capture.take()
            return made(Reply, (outcome, value, generation.journal.balance if generation else 0, output))
        finally:
            self.gate.leave()

    def _begin(self, ticket: Ticket, generation: Generation) -> None:
        recovered, self._generation = self._generation is not generation, generation
        generation.journal.begin_call(ticket)
        for link, _ in self.groups.links.values():
            link.begin_call()
        if recovered:
            self._repairs.after_failure()

    def _fault(self) -> str | None:
        """Why raypar cut a collective of this call short, if it did."""
        for link, _ in self.groups.links.values():
            if fault := link.fault():
                return fault
        return self._generation.fault if self._generation else None

    def _perform(self, task: Task) -> Any:
        """Everything under this frame may be interrupted."""
        if (context := self._contexts.get(task.layout)) is None:
            context = self._contexts[task.layout] = Rank(self._process, raypar.Layout.parse(task.layout))
        set_current(context)
        match task.verb:
            case Verb.CALL:
                value = self._call(task)
                if type(value) is GeneratorType:
                    raise UsageError(
                        "This is a generator. Call it through .stream(...), which yields each of its steps."
                    )
                return value
            case Verb.STEP:
                return self._step(task.target)
            case Verb.SPAWN:
                value = self._objects[task.keep_as] = self._call(task)
                return marks.methods_of(value) if task.wants_result else None
            case Verb.STREAM:
                if not isinstance(value := self._call(task), Iterator):
                    raise UsageError(f"stream needs a generator, but this returned a {type(value).__name__}.")
                self._objects[task.keep_as] = Steps(value, self._process.device.type)
                return self._step(task.keep_as)
            case Verb.DROP:
                return self._drop(task.target)
            case Verb.START_TRACE | Verb.END_TRACE:
                ended, self._trace = self._trace, Trace() if task.verb == Verb.START_TRACE else None
                if self._generation:
                    self._generation.journal.trace = self._trace.collectives if self._trace else None
                return ended.spans() if ended else []
        return _END

    def _call(self, task: Task) -> Any:
        function: Any = task.function
        common = task.common
        if common is None:
            given, args, kwargs = None, (), {}
        elif type(common) is bytes:
            given, args, kwargs = codec.decode(common)
        else:
            given, args, kwargs = codec.decode(common, functools.partial(self._resolve, task))
            args, kwargs = tuple(map(codec.fetch, args)), {name: codec.fetch(each) for name, each in kwargs.items()}
        if type(function) is str:
            given = getattr(self._object(task.target), function)
        elif function is not None:
            given = self._functions.load(function)
        value = given(*args, **kwargs)  # type: ignore[misc]
        return asyncio.run(value) if type(value) is CoroutineType else value

    def _resolve(self, task: Task, kind: str, key: Any) -> Any:
        return (
            self._object(key)
            if kind == "handle"
            else codec.decode(task.own[key], functools.partial(self._resolve, task))
        )

    def _step(self, key: str | None) -> Any:
        return self._object(key).advance(_END)

    def _drop(self, key: str | None) -> None:
        dropped = self._objects.pop(key, None)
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
        at, fault = time.time(), self._fault()
        own, on_link = not self.gate.interrupted and not fault, bool(fault and fault.startswith("On link"))
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HIDDEN)]
        packed = pickle_exception(error, cloudpickle.dumps) if own else None
        with contextlib.suppress(RuntimeError):
            traceback.clear_frames(error.__traceback__)  # After an out-of-memory error, its locals hold the memory.
        summary = fault if fault and on_link else describe_exception(error)
        return Failure(at, own, summary, "".join(report.format()), packed, on_link and "does not match" in summary)
