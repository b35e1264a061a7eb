"""Running calls on a rank, in its main thread, where a signal can interrupt even a sleep."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import time
import traceback
from collections.abc import Iterator, Sequence
from types import CoroutineType, GeneratorType
from typing import Any

from ray import cloudpickle

import raypar
from raypar.comm.epoch import Epoch
from raypar.comm.records import Aborted
from raypar.errors import UsageError, describe_exception, pickle_exception
from raypar.protocol.calls import Failure, Head, Outcome, PlainReply, PlainTicket, Verb
from raypar.rank import marks
from raypar.rank.context import Rank
from raypar.rank.repair import Repairs
from raypar.rank.settling import settle_call
from raypar.rank.state import set_current
from raypar.rank.steps import Steps
from raypar.rpc import codec, simple
from raypar.rpc.functions import Loaded
from raypar.sources import Origin, origin_of
from raypar.worker.gate import Gate
from raypar.worker.output import Capture
from raypar.worker.tracing import Trace

CALL, RETURNED, FAILED = Verb.CALL, Outcome.RETURNED, Outcome.FAILED
_END = object()
_HIDDEN = Origin.RAYPAR | Origin.RUNPY


class Executor:
    def __init__(self, root: Rank, capture: Capture) -> None:
        self.gate = Gate(Executor._perform.__code__)
        self.capture = capture
        self.device = root.device
        self.groups = root._process.groups
        self.failure: tuple[PlainTicket, Failure] | None = None
        self._process = root._process
        self._contexts = {str(root._geometry): root}
        self._objects: dict[str | None, Any] = {}
        self._functions = Loaded()
        self._trace: Trace | None = None
        self._repairs = Repairs()
        self._on_nccl = self.groups.backend == "nccl"
        self._epoch = self.groups.fabric.epoch if self.groups.fabric else None
        set_current(root)

    def execute(self, ticket: PlainTicket, head: Head, common: Any, own: Sequence[Any]) -> PlainReply:
        """Run a task. Where ranks share cores, each line here runs with cold caches, so the usual case takes few."""
        gate, groups, trace = self.gate, self.groups, self._trace
        if not gate.enter(ticket):
            return Outcome.REFUSED, None, 0, ()
        try:
            began = trace and time.monotonic()
            try:
                groups.restore()
                if groups.fabric is not None:
                    if groups.links or groups.fabric.epoch is not self._epoch:
                        self._begin(ticket, groups.fabric.epoch)
                    else:
                        groups.fabric.epoch.recorder.begin_call(ticket)
                value = self._perform(head, common, own)
                if self._on_nccl:
                    settle_call(self._process)
                if fault := self._fault():
                    raise Aborted(fault)  # The program caught the abort, but its tensors are undefined all the same.
            except BaseException as error:
                self.failure, outcome, value = (ticket, self._describe(error)), FAILED, None
                self._process.checks.clear()
            else:
                outcome, value = (RETURNED, None) if value is None else _packed(value, wanted=head[5])
            epoch = self._epoch
            if epoch is not None and epoch.aborted:
                outcome, value = FAILED, None  # An aborted NCCL kernel raises nothing, and leaves garbage.
            if trace and began and self._trace is trace:
                trace.add_call(head[4] or head[0], outcome, began)
            output = () if outcome is FAILED else self.capture.take()
            return outcome, value, 0 if epoch is None else epoch.recorder.balance, output
        finally:
            gate.leave()

    def _begin(self, ticket: PlainTicket, epoch: Epoch) -> None:
        recovered, self._epoch = self._epoch is not epoch, epoch
        epoch.recorder.begin_call(ticket)
        for link, _ in self.groups.links.values():
            link.begin_call()
        if recovered:
            self._repairs.after_failure()

    def _fault(self) -> str | None:
        """Why raypar cut a collective of this call short, if it did."""
        if self.groups.links:
            for link, _ in self.groups.links.values():
                if fault := link.fault():
                    return fault
        return None if self._epoch is None else self._epoch.fault

    def _perform(self, head: Head, common: Any, own: Sequence[Any]) -> Any:
        """Everything under this frame may be interrupted."""
        verb, layout, target, keep_as, _, wants_result, _, function = head
        if layout not in self._contexts:
            self._contexts[layout] = Rank(self._process, raypar.Layout.parse(layout))
        set_current(self._contexts[layout])
        if verb == CALL:
            value = self._call(target, function, common, own)
            if type(value) is GeneratorType:
                raise UsageError("This is a generator. Call it through .stream(...), which yields each of its steps.")
            return value
        match verb:
            case Verb.STEP:
                return self._step(target)
            case Verb.SPAWN:
                value = self._objects[keep_as] = self._call(target, function, common, own)
                return marks.methods_of(value) if wants_result else None
            case Verb.STREAM:
                if not isinstance(value := self._call(target, function, common, own), Iterator):
                    raise UsageError(f"stream needs a generator, but this returned a {type(value).__name__}.")
                self._objects[keep_as] = Steps(value, self._process.device.type)
                return self._step(keep_as)
            case Verb.DROP:
                return self._drop(target)
            case Verb.START_TRACE | Verb.END_TRACE:
                ended, self._trace = self._trace, Trace() if verb == Verb.START_TRACE else None
                if self._epoch:
                    self._epoch.recorder.trace = self._trace.collectives if self._trace else None
                return ended.spans() if ended else []
        return _END

    def _call(self, target: str | None, function: Any, common: Any, own: Sequence[Any]) -> Any:
        given: Any
        if common is None:
            given, args, kwargs = None, (), None
        elif type(common) is bytes:
            given, args, kwargs = simple.decode(common)
        else:
            given, args, kwargs = codec.decode(common, functools.partial(self._resolve, own))
            args, kwargs = tuple(map(codec.fetch, args)), {name: codec.fetch(each) for name, each in kwargs.items()}
        if type(function) is str:
            given = getattr(self._object(target), function)
        elif function is not None:
            given = self._functions.load(function)
        value = given(*args, **kwargs) if kwargs else given(*args)
        return asyncio.run(value) if type(value) is CoroutineType else value

    def _resolve(self, own: Sequence[Any], kind: str, key: Any) -> Any:
        return self._object(key) if kind == "handle" else codec.decode(own[key], functools.partial(self._resolve, own))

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
        on_garbage = any(each.connections.aborting for each in self.groups.fabrics if not each.stale)
        own = not (self.gate.interrupted or fault or on_garbage)
        on_link = bool(fault and fault.startswith("On link"))
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if origin_of(frame.filename) not in _HIDDEN]
        packed = pickle_exception(error, cloudpickle.dumps) if own else None
        with contextlib.suppress(RuntimeError):
            traceback.clear_frames(error.__traceback__)  # After an out-of-memory error, its locals hold the memory.
        summary = fault if fault and on_link else describe_exception(error)
        return Failure(at, own, summary, "".join(report.format()), packed, on_link and "does not match" in summary)


def _packed(value: Any, wanted: bool) -> tuple[str, Any]:
    """A reply's outcome and value."""
    if value is _END:
        return Outcome.EXHAUSTED, None
    try:
        return RETURNED, codec.encode(value) if wanted else None
    except Exception as error:
        return Outcome.UNSENDABLE, f"{type(value).__name__} ({describe_exception(error)})"
