"""Turning a function and its arguments into each rank's task, and the ranks' replies into the result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from raypar.errors import CollectiveMismatch, SerializationError, UsageError, describe_exception
from raypar.protocol.calls import (
    Access,
    Action,
    Function,
    Method,
    Outcome,
    Reply,
    Run,
    Spawn,
    StartStream,
    StepStream,
    Task,
)
from raypar.protocol.refs import Ref
from raypar.protocol.registry import SpawnKind
from raypar.rank.marks import CallMark, stateful_of
from raypar.rows import batches
from raypar.rpc import actors, codec
from raypar.util.messages import name_ranks
from raypar.world.dispatch.arguments import PackedArguments, Sender
from raypar.world.dispatch.job import Job
from raypar.world.dispatch.shape import Shape
from raypar.world.dispatch.splitter import split_batch
from raypar.world.future import Delivery

END = object()  # In the place of a stream's next value.
_LASTING = frozenset((SpawnKind.STATEFUL, SpawnKind.REBUILT))
_MAY_CHANGE = frozenset((SpawnKind.STATEFUL, SpawnKind.HOLDER))


class Call:
    """One call of a function or a method, with its arguments pickled.

    Each of `waited_for`, `submitted`, `spawning` and `streaming` gives the job that runs it in that way.
    """

    def __init__(
        self,
        sender: Sender,
        shape: Shape,
        name: str,
        mark: CallMark,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lasting: bool = False,
        kind: SpawnKind = SpawnKind.PLAIN,
    ) -> None:
        """`function` may be a `Method`, of an object of this `kind`. A `lasting` call is kept, to be made again."""
        self.name = name
        self._shape = self._made_for = shape
        self._mark = mark
        self._idle_replicas: set[int] = set()  # Those with no rows, if they are skipped, or whose stream has ended.
        self._function: Function = function if isinstance(function, Method) else sender.functions.get(function)
        self._arguments: PackedArguments | None = None
        self._handles: Sequence[Any] = ()  # A stream keeps the objects among its arguments alive until it ends.
        kinds = {function.key: kind} if isinstance(function, Method) else {}
        if mark.kind == "split":
            args, kwargs = list(args), dict(kwargs)
            empty = split_batch(name, mark, shape, args, kwargs)
            self._idle_replicas.update(empty if mark.empty == "skip" else ())
        if args or kwargs or self._function is None:
            unpickled = function if self._function is None else None
            self._arguments = PackedArguments(sender, name, shape.size, unpickled, args, kwargs, lasting)
            kinds |= {key: handle._raypar_kind for key, handle in self._arguments.handles.items()}
        self._objects = frozenset(kinds)
        self._kinds = {*kinds.values()}
        self._repeatable = _LASTING.issuperset(self._kinds) and bool(kinds or (lasting and stateful_of(function)))
        self._replayable = self._repeatable and not (self._arguments and self._arguments.has_refs)
        self.access = Access.NONE if self._kinds <= {SpawnKind.PLAIN} else Access.READ
        if self._kinds & _MAY_CHANGE and not mark.readonly:
            self.access = Access.WRITE

    def waited_for(self) -> Job:
        return self._job(Run(self._function), self._result)

    def submitted(self) -> Job:
        return self._job(Run(self._function), self._delivery, store_result=True)

    def spawning(self, key: str) -> Job:
        """Make the job that keeps the call's result on the ranks under `key`.

        Its result is the new object's methods, its `SpawnKind`, and its mark if it is stateful.
        """

        def describe(replies: list[Reply]) -> Any:
            mark = replies[0].change and replies[0].change.spawned
            holds_state = bool(self._kinds & _MAY_CHANGE)
            if not mark:
                return self._result(replies), SpawnKind.HOLDER if holds_state else SpawnKind.PLAIN, None
            return (
                self._result(replies),
                SpawnKind.STATEFUL if mark.attributes != () or holds_state else SpawnKind.REBUILT,
                mark,
            )

        return self._job(Spawn(self._function, key), describe)

    def streaming(self, key: str, is_first: bool) -> Job:
        """Make the job for one step of a generator. Its result is the next value, or END."""
        if self._arguments is not None:
            self._handles = list(self._arguments.handles.values())
        job = self._job(StartStream(self._function, key) if is_first else StepStream(key), self._next_value)
        job.stream = key
        return job

    def _job(self, action: Action, result_of: Callable[[list[Reply]], Any], store_result: bool = False) -> Job:
        arguments = self._arguments
        job = Job(self.name, _LazyTasks(self, action, store_result, arguments), result_of, self._objects)
        job.release = self._release_arguments
        job.repeatable = self._repeatable
        job.replayable = self._replayable
        if arguments is not None:
            job.refs = arguments.refs
            job.futures = list(arguments.futures.values())
            job.size = arguments.size
        return job

    def _tasks(self, action: Action, store_result: bool, arguments: PackedArguments | None, world: Shape) -> list[Task]:
        """Return each rank's task, under the layout that the world has now."""
        shape = self._shape = self._made_for.on(world)
        if arguments is not None:
            arguments.add_results()
        is_as_made = shape.text == self._made_for.text
        if is_as_made:
            task = Task(
                self.name,
                shape.text,
                action,
                arguments.for_rank(0) if arguments else (),
                True,
                store_result,
                self.access,
            )
        elif portable := self._portable(action, arguments):
            task = portable._replace(layout=shape.text, wants_result=True, store_result=store_result)
        else:
            raise UsageError(
                f"{self.name} did not run: it was made for the ranks of {self._made_for.text}, and the world has "
                f"become {shape.text}. Call it again."
            )
        tasks = [task] * shape.size
        if self._mark.kind != "all":
            answering = set(self._answering())
            silent = task._replace(wants_result=False)
            tasks = [task if rank in answering else silent for rank in range(shape.size)]
        if arguments and arguments.differ_by_rank and is_as_made:
            tasks = [task._replace(arguments=arguments.for_rank(rank)) for rank, task in enumerate(tasks)]
        if self._idle_replicas:
            idle = Task(self.name, shape.text, None, access=self.access)
            tasks = [idle if shape.replica_of[rank] in self._idle_replicas else task for rank, task in enumerate(tasks)]
        return tasks

    def _portable(self, action: Action, arguments: PackedArguments | None) -> Task | None:
        """Return one task that suits any rank of any layout, or None if the call depends on this one."""
        payloads = arguments.for_any_rank() if arguments else []
        if payloads is None or self._made_for.is_view or self._idle_replicas or self._mark.empty == "skip":
            return None
        return Task(self.name, self._shape.text, action, payloads, access=self.access)

    def _answering(self) -> Sequence[int]:
        """The ranks whose results make up the call's."""
        if self._mark.kind == "one":
            return self._shape.leaders[:1]
        if self._mark.kind == "split":
            return [rank for replica, rank in enumerate(self._shape.leaders) if replica not in self._idle_replicas]
        return range(self._shape.size)

    def _result(self, replies: Sequence[Reply]) -> Any:
        return self._combiner()([self._decode(rank, replies[rank]) for rank in self._answering()])

    def _combiner(self) -> Callable[[list[Any]], Any]:
        """Return the function that makes the call's result of the answering ranks' values."""
        if self._mark.kind == "one" or (self._mark.join == "first" and self._answering()):
            return operator.itemgetter(0)
        return batches.join if self._mark.kind == "split" and self._mark.join == "cat" and self._answering() else list

    def _delivery(self, replies: Sequence[Reply]) -> Delivery:
        """Make a future's result. Large values stay in the object store until they are asked for."""
        answers = [replies[rank] for rank in self._answering()]
        outcomes = {answer.outcome for answer in answers}

        def refs() -> list[Any]:
            return [answer.result if answer.outcome is Outcome.STORED else _stored(answer) for answer in answers]

        may_not_join = self.access is Access.WRITE and self._combiner() is batches.join  # It would then not count.
        if Outcome.STORED in outcomes and Outcome.UNSENDABLE not in outcomes and not may_not_join:
            return Delivery(functools.cache(lambda: self._result(replies)), refs, True, self._combiner())
        value = self._result(replies)
        return Delivery(lambda: value, refs, False, self._combiner())

    def _next_value(self, replies: Sequence[Reply]) -> Any:
        """Make a stream's next value of the replies. In a split stream a replica may end before the others."""
        replica_of = self._shape.replica_of
        ended = [rank for rank, reply in enumerate(replies) if reply.outcome is Outcome.EXHAUSTED]
        going = [rank for rank, reply in enumerate(replies) if reply.outcome is not Outcome.EXHAUSTED]
        if not going:
            return END
        replicas = {replica_of[rank] for rank in ended}
        if ended and (self._mark.kind != "split" or any(replica_of[rank] in replicas for rank in going)):
            raise CollectiveMismatch(
                f"The stream of {self.name} ended on {name_ranks(ended)} but not on {name_ranks(going)}. "
                "Yield equally often on every rank.",
                ranks=ended,
                calls={**dict.fromkeys(ended, "returned"), **dict.fromkeys(going, "yielded")},
            )
        self._idle_replicas |= replicas
        return self._result(replies)

    def _release_arguments(self) -> None:
        if self._arguments is not None:
            self._arguments.recycle()
            self._arguments = None

    def _decode(self, rank: int, reply: Reply) -> Any:
        if reply.outcome is Outcome.UNSENDABLE:
            raise SerializationError(
                f"{self.name} ran, but rank {rank} cannot send back its result, a {reply.problem}. "
                "Return plain data, and keep such an object on the ranks with world.spawn.",
                rank=rank,
            )
        try:
            return result_in(reply)
        except Exception as error:
            message = f"{self.name} ran, but rank {rank}'s result cannot be read here: {describe_exception(error)}."
            raise SerializationError(message, rank=rank) from error


class _LazyTasks(NamedTuple):
    """A call's tasks, worked out only as it is sent."""

    call: Call
    action: Action
    store_result: bool
    arguments: PackedArguments | None

    def under(self, world: Shape) -> Sequence[Task]:
        return self.call._tasks(self.action, self.store_result, self.arguments, world)

    def portable(self) -> Task | None:
        return self.call._portable(self.action, self.arguments)


def result_in(reply: Reply) -> Any:
    """Unpickle the value in one rank's reply."""
    if reply.outcome is Outcome.STORED:
        return actors.get(cast(Ref[Any], reply.result))
    return None if reply.result is None else codec.decode(reply.result)


def _stored(reply: Reply) -> Any:
    return actors.put(None if reply.result is None else codec.SelfDecoding(reply.result))
