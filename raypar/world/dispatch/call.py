"""Turning a call's arguments into each rank's task, and the ranks' replies into its result."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import ray

from raypar.coordinator.root_causes import name_ranks
from raypar.errors import CollectiveMismatch, SerializationError, UsageError, describe_exception
from raypar.layout.model import Layout
from raypar.layout.shares import share_bounds
from raypar.protocol.calls import Outcome, Reply, Task, Verb, made
from raypar.rank.marks import Mark, PerRank
from raypar.rpc import codec, simple
from raypar.rpc.segment_pool import INLINE_BYTES, Pool, Shared
from raypar.world.dispatch import rows
from raypar.world.future import Delivery

END = object()


class Shape:
    """What calls need to know of a layout, worked out once."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.text, self.size = layout, str(layout), layout.world_size
        self.replica_of: list[int] = layout._positions("dp").tolist()
        self.leaders = layout.ranks(pp=layout.pp - 1, tp=0, cp=0)


class Caller(Protocol):
    """What a call's arguments need from the session."""

    pool: Pool

    def key_of(self, value: Any) -> str | None: ...
    def pickled_function(self, function: Any) -> bytes | None: ...
    def shares_memory(self) -> bool: ...


class Spread:
    """One call, frozen at the moment it was made: later changes to the arguments do not reach the ranks."""

    objects: frozenset[str] = frozenset()  # The spawned objects among its arguments.
    left_out: frozenset[int] = frozenset()  # Replicas.
    refs: Sequence[Any] = ()
    _handles: Sequence[Any] = ()  # Keeps their objects alive: a stream starts only at its first step.
    _common: Any = None
    _shared: Sequence[Shared] = ()
    _own: Sequence[Sequence[Any]] = ()

    def __init__(
        self,
        caller: Caller,
        shape: Shape,
        name: str,
        mark: Mark,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lasting: bool = False,
    ) -> None:
        """`function` may be a method's name. A `lasting` call is kept, to be made again after a restart."""
        self.shape, self.name, self.mark = shape, name, mark
        self._function = function if isinstance(function, str) else caller.pickled_function(function)
        if args or kwargs or self._function is None or mark.kind == "split":
            self._caller, self._lasting = caller, lasting
            self._pack(function if self._function is None else None, list(args), dict(kwargs))

    def tasks(self, verb: str, target: str | None, keep_as: str | None = None, store: bool = False) -> list[Task]:
        shape, answering = self.shape, self._answering(verb)
        parts = (None, None) if verb == Verb.STEP else (self._function, self._common)
        task = Task(verb, shape.text, target, keep_as, self.name, True, store, *parts)
        if len(answering) == shape.size and not self._own:
            return [task] * shape.size
        tasks = [task._replace(wants_result=False)] * shape.size
        for rank in answering:
            tasks[rank] = task
        for rank, replica in enumerate(shape.replica_of):
            if replica in self.left_out:
                tasks[rank] = Task(Verb.NOTHING, shape.text)
            elif self._own and verb != Verb.STEP:
                tasks[rank] = tasks[rank]._replace(own=[each[rank] for each in self._own])
        return tasks

    def result(self, replies: Sequence[Reply], verb: str = Verb.CALL) -> Any:
        if self._shared:  # The call has succeeded, so no rank is still reading its arguments.
            self._caller.pool.recycle(self._shared)
            self._shared, self._common, self._own = (), None, ()
        values = [self._decode(rank, replies[rank]) for rank in self._answering(verb)]
        if verb == Verb.SPAWN or self.mark.kind == "one":
            return values[0]
        return rows.join(values) if self.mark.kind == "split" and self.mark.join == "cat" and values else values

    def delivery(self, replies: Sequence[Reply]) -> Delivery:
        """The result of a submitted call. Large values stay in the object store until they are asked for."""
        answers = [replies[rank] for rank in self._answering(Verb.CALL)]
        outcomes = {each.outcome for each in answers}

        def refs() -> list[Any]:
            return [
                each.value if each.outcome == Outcome.STORED else ray.put(codec.Packed(each.value)) for each in answers
            ]

        self._handles, self._common, self._own, self._shared = [], None, (), ()
        if Outcome.STORED in outcomes and Outcome.UNSENDABLE not in outcomes:
            return Delivery(functools.cache(lambda: self.result(replies)), refs, True)
        value = self.result(replies)
        return Delivery(lambda: value, refs, False)

    def _pack(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._per_rank: list[PerRank] = []
        if self.mark.kind == "split":
            self._split(args, kwargs)
        self._given, own = (args, kwargs), []
        self._common = self._freeze((function, args, kwargs))
        if type(self._common) is bytes:  # It holds nothing that is per rank, and no reference.
            del self._given
            return
        for each in self._per_rank:  # Grows if they are nested.
            parcels = {key: self._freeze(value) for key, value in {id(v): v for v in each.values}.items()}
            own.append([parcels[id(value)] for value in each.values])
        tops = (
            top for each in (*args, *kwargs.values()) for top in (each.values if type(each) is PerRank else (each,))
        )
        self._own, self.refs = own, list({value for value in tops if isinstance(value, ray.ObjectRef)})
        del self._given, self._per_rank

    def step(self, replies: Sequence[Reply]) -> Any:
        """The next value of a stream, or END. In a split stream a replica may end before the others."""
        ended = [rank for rank, reply in enumerate(replies) if reply.outcome == Outcome.EXHAUSTED]
        if len(ended) == len(replies):
            return END
        replicas = {self.shape.replica_of[rank] for rank in ended}
        going = [rank for rank, reply in enumerate(replies) if reply.outcome != Outcome.EXHAUSTED]
        if ended and (self.mark.kind != "split" or any(self.shape.replica_of[rank] in replicas for rank in going)):
            raise CollectiveMismatch(
                f"The stream of {self.name} ended on {name_ranks(ended)} but not on {name_ranks(going)}. "
                "Yield equally often on every rank.",
                ranks=ended,
                calls={**dict.fromkeys(ended, "returned"), **dict.fromkeys(going, "yielded")},
            )
        self.left_out |= replicas
        return self.result(replies)

    def _answering(self, verb: str) -> Sequence[int]:
        if verb == Verb.SPAWN or self.mark.kind == "one":
            return self.shape.leaders[:1]
        if self.mark.kind == "split":
            return [rank for replica, rank in enumerate(self.shape.leaders) if replica not in self.left_out]
        return range(self.shape.size)

    def _split(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        places: dict[str, tuple[Any, Any]] = {}
        for name in self.mark.names or self.mark.positional[:1] or ("the first argument",):
            index = (
                self.mark.positional.index(name) if name in self.mark.positional else len(args) * bool(self.mark.names)
            )
            if name in kwargs or index < len(args):
                places[name] = (kwargs, name) if name in kwargs else (args, index)
        if not places:
            raise UsageError(f"{self.name} splits {', '.join(self.mark.names) or 'its first argument'}, but got none.")
        batch = {name: codec.fetch(holder[key]) for name, (holder, key) in places.items()}
        bounds = share_bounds(rows.count_rows(batch), self.shape.layout.dp)
        for name, (holder, key) in places.items():
            shares = [rows.cut(batch[name], start, stop) for start, stop in bounds]
            holder[key] = PerRank(tuple(shares[replica] for replica in self.shape.replica_of))
        if self.mark.empty == "skip":
            self.left_out = frozenset(replica for replica, (start, stop) in enumerate(bounds) if start == stop)

    def _substitute(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, PerRank):
            if len(value.values) != self.shape.size:
                raise UsageError(f"per_rank has {len(value.values)} values, but the world has {self.shape.size} ranks.")
            if value not in self._per_rank:
                self._per_rank.append(value)
            return "own", self._per_rank.index(value)
        if key := self._caller.key_of(value):
            self.objects |= {key}
            self._handles = [*self._handles, value]
            return "handle", key
        return None

    def _freeze(self, value: Any) -> Any:
        try:
            parcel = codec.encode(value, self._substitute)
        except UsageError:
            raise
        except Exception as error:
            named = {**{f"argument {index + 1}": each for index, each in enumerate(self._given[0])}, **self._given[1]}
            culprit = next((name for name, each in named.items() if not self._pickles(each)), None)
            raise SerializationError(
                f"Cannot send {culprit or 'the code, or something that it refers to,'} of {self.name} to the ranks: "
                f"{describe_exception(error)}. Make such an object on the ranks, and pass what it takes to make it."
            ) from error
        if isinstance(parcel, bytes):
            return parcel
        if parcel.size <= INLINE_BYTES:
            return parcel.copy()
        # Either way it is written once, however many ranks read it.
        if not self._lasting and self._caller.shares_memory() and (shared := self._caller.pool.write(parcel)):
            self._shared = [*self._shared, shared]
            return shared
        return ray.put(parcel)

    def _pickles(self, value: Any) -> bool:
        try:
            codec.encode(value.values if isinstance(value, PerRank) else value, self._substitute)
        except Exception:
            return False
        return True

    def _decode(self, rank: int, reply: Reply) -> Any:
        if reply.value is None:
            return None
        if reply.outcome == Outcome.UNSENDABLE:
            raise SerializationError(
                f"{self.name} ran, but rank {rank} cannot send back its result, a {reply.value}. "
                "Return plain data, and keep such an object on the ranks with world.spawn.",
                rank=rank,
            )
        try:
            if type(reply.value) is bytes:
                return simple.decode(reply.value)
            if reply.outcome == Outcome.STORED:
                return ray.get(reply.value)
            joined = self.mark.kind == "split" and self.mark.join == "cat"  # Joining tensors copies them.
            return codec.borrow(reply.value) if joined else codec.decode(reply.value)
        except Exception as error:
            message = f"{self.name} ran, but rank {rank}'s result cannot be read here: {describe_exception(error)}."
            raise SerializationError(message, rank=rank) from error


def with_simple_arguments(bare: list[Task], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Task] | None:
    """The tasks of a call that had no arguments, with these. None unless they are small and simple."""
    try:
        common = simple.encode((None, args, kwargs or None))
    except simple.NotSimple:
        return None
    if len(common) > INLINE_BYTES:
        return None
    tasks, last, task = [], None, bare[0]
    for each in bare:
        if each is not last:
            last, task = each, made(Task, (*each[:8], common, ()))
        tasks.append(task)
    return tasks
