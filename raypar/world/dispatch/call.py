"""Turning a function and its arguments into each rank's task, and the ranks' replies into the result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from raypar.errors import CollectiveMismatch, SerializationError, describe_exception
from raypar.protocol.calls import Action, Function, Method, Outcome, Reply, Run, Spawn, StartStream, StepStream, Task
from raypar.protocol.refs import Ref
from raypar.rank.marks import Mark
from raypar.rows import batches
from raypar.rpc import actors, codec
from raypar.wording import name_ranks
from raypar.world.dispatch.arguments import Arguments, Sender
from raypar.world.dispatch.dispatcher import Job, Pending
from raypar.world.dispatch.shape import Shape
from raypar.world.dispatch.splitting import split_batch
from raypar.world.future import Delivery

END = object()  # In the place of a stream's next value.


class Call:
    """Each of `waited_for`, `submitted`, `spawning` and `streaming` gives the job that runs it in that way."""

    def __init__(
        self,
        sender: Sender,
        shape: Shape,
        name: str,
        mark: Mark,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lasting: bool = False,
    ) -> None:
        """`function` may be a `Method`. A `lasting` call is kept, to be made again after a restart."""
        self.name = name
        self._shape = shape
        self._mark = mark
        self._idle_replicas: set[int] = set()  # Those with no rows, if they are skipped, or whose stream has ended.
        self._function: Function = function if isinstance(function, Method) else sender.functions.get(function)
        self._objects = frozenset([function.key] if isinstance(function, Method) else ())
        self._arguments: Arguments | None = None
        self._handles: Sequence[Any] = ()  # A stream keeps the objects among its arguments alive until it ends.
        if mark.kind == "split":
            args, kwargs = list(args), dict(kwargs)
            empty = split_batch(name, mark, shape, args, kwargs)
            self._idle_replicas.update(empty if mark.empty == "skip" else ())
        if args or kwargs or self._function is None:
            unpickled = function if self._function is None else None
            self._arguments = Arguments(sender, name, shape.size, unpickled, args, kwargs, lasting)
            self._objects = self._objects.union(self._arguments.handles)

    def waited_for(self) -> Job:
        return self._job(Run(self._function), self._result)

    def submitted(self) -> Job:
        return self._job(Run(self._function), self._delivery, store_result=True)

    def spawning(self, key: str) -> Job:
        """Its result is the new object's methods."""
        return self._job(Spawn(self._function, key), self._result)

    def streaming(self, key: str, is_first: bool) -> Job:
        """Its result is the next value, or END."""
        if self._arguments is not None:
            self._handles = list(self._arguments.handles.values())
        return self._job(StartStream(self._function, key) if is_first else StepStream(key), self._next_value)

    def _job(self, action: Action, result_of: Callable[[list[Reply]], Any], store_result: bool = False) -> Job:
        arguments = self._arguments
        if arguments is None or not arguments.futures:
            return Job(self._tasks(action, store_result), result_of, self._objects, arguments.refs if arguments else ())

        def complete() -> list[Task]:
            arguments.add_results()
            return self._tasks(action, store_result)

        pending = Pending(list(arguments.futures.values()), complete)
        return Job([Task(self.name, self._shape.text, None)], result_of, self._objects, arguments.refs, pending=pending)

    def _tasks(self, action: Action, store_result: bool) -> list[Task]:
        shape = self._shape
        arguments = self._arguments
        task = Task(self.name, shape.text, action, arguments.for_rank(0) if arguments else (), True, store_result)
        tasks = [task] * shape.size
        if self._mark.kind != "all":
            answering = set(self._answering())
            silent = task._replace(wants_result=False)
            tasks = [task if rank in answering else silent for rank in range(shape.size)]
        if arguments and arguments.differ_by_rank:
            tasks = [each._replace(arguments=arguments.for_rank(rank)) for rank, each in enumerate(tasks)]
        if self._idle_replicas:
            idle = Task(self.name, shape.text, None)
            tasks = [idle if shape.replica_of[rank] in self._idle_replicas else each for rank, each in enumerate(tasks)]
        return tasks

    def _answering(self) -> Sequence[int]:
        """The ranks whose results make up the call's."""
        if self._mark.kind == "one":
            return self._shape.leaders[:1]
        if self._mark.kind == "split":
            return [rank for replica, rank in enumerate(self._shape.leaders) if replica not in self._idle_replicas]
        return range(self._shape.size)

    def _result(self, replies: Sequence[Reply]) -> Any:
        self._release_arguments()
        return self._combiner()([self._decode(rank, replies[rank]) for rank in self._answering()])

    def _combiner(self) -> Callable[[list[Any]], Any]:
        if self._mark.kind == "one":
            return operator.itemgetter(0)
        return batches.join if self._mark.kind == "split" and self._mark.join == "cat" and self._answering() else list

    def _delivery(self, replies: Sequence[Reply]) -> Delivery:
        """Large values stay in the object store until they are asked for."""
        self._release_arguments()
        answers = [replies[rank] for rank in self._answering()]
        outcomes = {each.outcome for each in answers}

        def refs() -> list[Any]:
            return [each.result if each.outcome is Outcome.STORED else _stored(each) for each in answers]

        if Outcome.STORED in outcomes and Outcome.UNSENDABLE not in outcomes:
            return Delivery(functools.cache(lambda: self._result(replies)), refs, True, self._combiner())
        value = self._result(replies)
        return Delivery(lambda: value, refs, False, self._combiner())

    def _next_value(self, replies: Sequence[Reply]) -> Any:
        """In a split stream a replica may end before the others."""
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


def result_in(reply: Reply) -> Any:
    if reply.outcome is Outcome.STORED:
        return actors.get(cast(Ref[Any], reply.result))
    return None if reply.result is None else codec.decode(reply.result)


def _stored(reply: Reply) -> Any:
    return actors.put(None if reply.result is None else codec.SelfDecoding(reply.result))
