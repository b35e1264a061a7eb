"""Running calls on a rank, in its main thread, where a signal can interrupt even a sleep."""

from __future__ import annotations

import asyncio
import functools
import gc
import time
import traceback
from collections.abc import Iterator, Sequence
from types import CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from raypar.cluster import exit_handlers
from raypar.comm.records import Aborted
from raypar.comm.usage import Interval, Usage
from raypar.errors import UsageError, describe_exception, pickle_exception
from raypar.protocol.calls import (
    Argument,
    CallId,
    Change,
    Drop,
    Function,
    Method,
    Outcome,
    Recut,
    Reply,
    Restore,
    Run,
    SetTracing,
    Spawn,
    StartStream,
    StepStream,
    TakeSnapshot,
    Task,
)
from raypar.protocol.commands import Failure, MarkTorn
from raypar.protocol.refs import Actor
from raypar.protocol.state import PlansUpkeep, Position
from raypar.rank import marks, state
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import settle_call
from raypar.rank.ddp_reset import DdpReset
from raypar.rank.modes import Modes, read_modes, restore_modes
from raypar.rank.stream import RankStream
from raypar.rank.torn import UpdateWatch
from raypar.rows.batches import recut
from raypar.rpc import codec
from raypar.rpc.functions import FunctionLoader
from raypar.util.sources import Origin, origin_of
from raypar.worker.call_server import Caller
from raypar.worker.contexts import Contexts
from raypar.worker.debugger import Debugger
from raypar.worker.gate import Gate
from raypar.worker.output import Capture
from raypar.worker.spawned import SpawnedObjects
from raypar.worker.tracing import Tracer

if TYPE_CHECKING:
    from raypar.worker.state.transactions import RankTransactions

_END_OF_STREAM = object()
_WORK = (Run, StartStream, StepStream)  # Loading a model, or restoring it, says nothing of who is slow.


class Executor:
    """Runs one task at a time, and turns its result or its exception into a reply."""

    def __init__(self, root: Rank, capture: Capture, coordinator: Actor[PlansUpkeep], group: int) -> None:
        self.gate = Gate(Executor._perform.__code__)
        self.debugger = Debugger(self.gate, root.process.replay)
        self.capture = capture
        self.device = root.device
        self.groups = root.process.groups
        self.process = root.process
        self._contexts = Contexts(root)
        self._objects = SpawnedObjects()
        self._functions = FunctionLoader()
        self._tracer = Tracer(self.groups.fabric)
        self.usage = self.groups.fabric.site.usage if self.groups.fabric else Usage()
        self._repairs = DdpReset()
        self._epoch = self.groups.fabric.epoch if self.groups.fabric else None  # That of the latest call.
        self._failure: tuple[CallId, Failure] | None = None
        self.last_failed: CallId | None = None  # On any rank.
        self.verdict: MarkTorn | None = None  # On that call, if the coordinator has found it to have torn anything.
        self._watch = UpdateWatch(self.groups.backend == "nccl")
        self._has_communicated = False
        self._began: tuple[CallId, Modes] | None = None  # The latest call, and what it began with.
        self._first_modes = read_modes()
        self._coordinator = coordinator
        self._group = group
        self._transactions: RankTransactions | None = None  # Until there is a stateful object.
        state.set_current(root)

    def serve(self, caller: Caller) -> None:
        """Run the calls of a direct connection until it closes."""
        while received := caller.next_call():
            call, task = received
            caller.send(call, self.execute(call, task), task.store_result)
            del received, task  # Large arguments are not to be held while the rank is idle.

    def execute(self, call: CallId, task: Task) -> Reply:
        """Run one call, unless its lease is over."""
        if not self.gate.enter(call):
            return Reply(Outcome.REFUSED)
        try:
            began = time.monotonic()
            self.usage.begin_call(began, counts=isinstance(task.action, _WORK))
            reply = self._attempt(call, task)
            self._tracer.add_call(task.name, reply.outcome, began)
            return reply
        finally:
            self.usage.end_call(time.monotonic())
            self.debugger.end_call()
            self.gate.leave()

    def exit(self, seconds: float) -> None:
        """End as Python does. Files are flushed between the steps, in case the next one never ends."""
        self.debugger.free_frames()
        exit_handlers.flush_files()
        exit_handlers.run_exit_handlers(seconds / 2)
        exit_handlers.flush_files()
        self._objects = SpawnedObjects()
        self._functions = FunctionLoader()
        gc.collect()
        exit_handlers.flush_files(close=True)

    def close(self) -> None:
        """Let go of all that belongs to this world, so that the process can join another."""
        self.debugger.free_frames()
        self._transactions = None
        self._objects = SpawnedObjects()
        self._repairs.hook.remove()
        self._watch.close()
        restore_modes(self._first_modes)
        state.leave()
        self.groups.close()

    def position(self) -> Position:
        """Say which objects this rank has and when they last changed, so that the coordinator can tell if a restore is
        due.
        """
        keys = self._objects.keys()
        links = frozenset(self.groups.links)
        updates = self._watch.updates if self._has_just_failed() else 0
        if (transactions := self._transactions) is None:
            return Position(None, keys, links, updates)
        changed_in = transactions.changed_in(self.last_failed)
        return Position(
            changed_in, keys - transactions.lacks(), links | transactions.links_tried, updates, transactions.stuck
        )

    def open_waits(self) -> list[Interval]:
        return [wait for fabric in self.groups.fabrics if not fabric.stale for wait in fabric.open_waits()]

    def failure_of(self, call: CallId | None) -> Failure | None:
        failure = self._failure
        return failure[1] if failure and failure[0] == call else None

    def _attempt(self, call: CallId, task: Task) -> Reply:
        """Run a task as a transaction, and keep its failure for the coordinator if it raises."""
        try:
            # A failure itself brings drops about, as its caller unwinds, and a drop may bring a snapshot about.
            if not isinstance(task.action, Drop | TakeSnapshot):
                self.debugger.free_frames()
            self._begin(call)
            self._watch.begin_call(is_transaction=bool(task.access))
            if task.access or self._transactions is not None:
                self._with_state().begin(call, task, self.last_failed)
            value = self._perform(task)
            if self.groups.backend == "nccl":
                settle_call(self.process)
            if fault := self._fault():
                raise Aborted(fault)  # The program caught the abort, but its tensors are undefined all the same.
            change = None if self._transactions is None else self._transactions.end(call, task)
        except BaseException as error:
            self._failure = call, self._describe(error)
            self.debugger.keep_frames(error.__traceback__, self._failure[1])
            self.process.deferred_checks.clear()
            for wait in self.open_waits():  # An aborted operation is never closed.
                self.usage.add_wait(*wait)
            if self._transactions is not None:
                self._transactions.fail(call, task)
            return Reply(Outcome.FAILED)
        return self._reply(value, task.wants_result, change)

    def _begin(self, call: CallId) -> None:
        """Undo what a failed call may have left, such as torch's modes and DDP's state, before the next starts."""
        verdict, self.verdict = self.verdict or MarkTorn("", False), None
        has_failed = self._has_just_failed()
        if has_failed and self._began is not None:
            restore_modes(self._began[1])
        self._began = call, read_modes()
        self.groups.restore()
        if self.groups.fabric is None:
            return
        epoch = self.groups.fabric.epoch
        epoch.recorder.begin_call(call)
        for link, _ in self.groups.links.values():
            link.begin_call()
        if epoch is not self._epoch:
            self._has_communicated |= bool(self._epoch and self._epoch.recorder.ended)
            self._epoch = epoch
            self._repairs.after_failure()
        if has_failed:  # Ranks that have never communicated train models of their own, each at its own pace.
            self._watch.after_failure(verdict.why if self._has_communicated else "", verdict.has_garbage)
            self._watch.begin_call(is_transaction=True)

    def _has_just_failed(self) -> bool:
        return self._began is not None and self._began[0] == self.last_failed

    def _perform(self, task: Task) -> Any:
        """Carry out a task's action. Everything under this frame may be interrupted."""
        state.set_current(self._contexts[task.layout])
        match task.action:
            case Run(function):
                value = self._call(function, task.arguments)
                if isinstance(value, GeneratorType):
                    raise UsageError(
                        "This is a generator. Call it through .stream(...), which yields each of its steps."
                    )
                return value
            case Spawn(function, key):
                instance = self._objects.add(key, self._call(function, task.arguments))
                if marks.stateful_of(type(instance)):
                    self._with_state()
                return marks.methods_of(instance) if task.wants_result else None
            case StartStream(function, key):
                steps = self._call(function, task.arguments)
                if not isinstance(steps, Iterator):
                    raise UsageError(f"stream needs a generator, but this returned a {type(steps).__name__}.")
                return self._objects.add(key, RankStream(steps)).advance(_END_OF_STREAM)
            case StepStream(key):
                return self._objects.get(key).advance(_END_OF_STREAM)
            case Drop(key) if self._transactions is not None and self._transactions.holds(key):
                return None
            case Drop(key, more_follow):
                return self._objects.drop(key, collect=not more_follow)
            case SetTracing(on):
                return self._tracer.switch(on)
            case TakeSnapshot():
                return self._with_state().take_snapshot()
            case Restore():
                return self._with_state().restore(self._perform_again)
            case None:
                return _END_OF_STREAM

    def _perform_again(self, task: Task) -> None:
        """Carry out a task once more, in a restore."""
        self.groups.restore()
        self._perform(task)

    def _with_state(self) -> RankTransactions:
        """Return the rank's transactions, made at their first use so that a rank with no stateful object need not import
        `nn`.
        """
        from raypar.worker.state.transactions import RankTransactions

        if self._transactions is None:
            self._transactions = RankTransactions(self._objects, self._contexts, self._coordinator, self._group)
        return self._transactions

    def _call(self, function: Function, arguments: Sequence[Argument]) -> Any:
        """Unpickle the arguments, and call the user's function."""
        target, args, kwargs = self._load(arguments) if arguments else (None, (), {})
        if isinstance(function, Method):
            target = getattr(self._objects.get(function.key), function.name)
        elif function is not None:
            target = self._functions.load(function)
        assert target is not None
        if marks.stateful_of(target):
            self._with_state().before_constructor()
        value = target(*args, **kwargs)
        return asyncio.run(value) if isinstance(value, CoroutineType) else value

    def _load(self, arguments: Sequence[Argument]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        function, args, kwargs = self._decode(arguments[0], arguments)
        return function, list(map(codec.fetch, args)), {name: codec.fetch(arg) for name, arg in kwargs.items()}

    def _decode(self, argument: Argument, arguments: Sequence[Argument]) -> Any:
        if isinstance(argument, Recut):
            me = state.current()
            shares = [self._decode(share, arguments) for share in argument.shares]
            return recut(shares, argument.parameter, argument.columns, me.coords.dp, me.geometry.dp)
        return codec.decode(argument, functools.partial(self._resolve, arguments))

    def _resolve(self, arguments: Sequence[Argument], placeholder: codec.Placeholder) -> Any:
        """Return what a placeholder in the arguments stands for on this rank."""
        if isinstance(placeholder, codec.SpawnedObject):
            return self._objects.get(placeholder.key)
        return self._decode(arguments[placeholder.position], arguments)

    def _reply(self, value: Any, wants_result: bool, change: Change | None) -> Reply:
        """Pickle a result into a reply. One that cannot be pickled does not fail the call."""
        outcome = Outcome.RETURNED
        result = None
        problem = ""
        if value is _END_OF_STREAM:
            outcome = Outcome.EXHAUSTED
        elif wants_result and value is not None:
            try:
                result = codec.encode(value)
            except Exception as error:
                outcome = Outcome.UNSENDABLE
                problem = f"{type(value).__name__} ({describe_exception(error)})"
        if self._epoch is not None and self._epoch.aborted:
            return Reply(Outcome.FAILED)  # An aborted NCCL kernel raises nothing, and leaves garbage.
        balance = 0 if self._epoch is None else self._epoch.recorder.balance
        return Reply(outcome, result, balance, self.capture.take(), problem, change)

    def _fault(self) -> str | None:
        """Why raypar cut a collective of this call short, if it did."""
        for link, _ in self.groups.links.values():
            if fault := link.fault():
                return fault
        return None if self._epoch is None else self._epoch.fault

    def _describe(self, error: BaseException) -> Failure:
        """Describe an exception for the coordinator, and say whether it is this rank's own or follows from an abort."""
        at = time.time()
        fault = self._fault()
        on_garbage = any(fabric.connections.aborting for fabric in self.groups.fabrics if not fabric.stale)
        own = not (self.gate.interrupted or fault or on_garbage)
        link_fault = fault if fault and fault.startswith("On link") else ""
        report = traceback.TracebackException.from_exception(error)
        hidden = Origin.RAYPAR | Origin.RUNPY
        report.stack[:] = [frame for frame in report.stack if origin_of(frame.filename) not in hidden]
        packed = pickle_exception(error, cloudpickle.dumps) if own else None
        summary = link_fault or describe_exception(error)
        return Failure(at, own, summary, "".join(report.format()), packed, "does not match" in link_fault)
