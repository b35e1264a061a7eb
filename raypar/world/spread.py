"""Turning a call's arguments into each rank's task, and the ranks' replies into its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from raypar.cluster import codec
from raypar.cluster.protocol import Outcome, Reply, Task, Verb
from raypar.cluster.verdicts import name_ranks
from raypar.errors import CollectiveMismatch, SerializationError, UsageError, describe_exception
from raypar.layout.model import Layout
from raypar.rank.marks import Mark, PerRank
from raypar.world import rows

END = object()


class Shape:
    """What calls need to know of a layout, worked out once."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.text, self.size = layout, str(layout), layout.world_size
        self.replica_of: list[int] = layout._positions("dp").tolist()
        self.leaders = layout.ranks(pp=layout.pp - 1, tp=0, cp=0)


class Spread:
    """One call, frozen at the moment it was made: later changes to the arguments do not reach the ranks."""

    def __init__(
        self, shape: Shape, name: str, mark: Mark, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any],
        key_of: Callable[[Any], str | None],
    ) -> None:  # fmt: skip
        self.shape, self.name, self.mark = shape, name, mark
        self.objects: set[str] = set()
        self._handles: list[Any] = []  # Keeps their objects alive: a stream starts only at its first step.
        self.left_out: set[int] = set()  # Replicas.
        self._key_of = key_of
        self._per_rank: list[PerRank] = []
        args, kwargs = list(args), dict(kwargs)
        if mark.kind == "split":
            self._split(args, kwargs)
        self._named = {**{f"argument {index + 1}": each for index, each in enumerate(args)}, **kwargs}
        self._common = self._freeze((function, args, kwargs))
        self._own: list[list[Any]] = []
        for each in self._per_rank:  # Grows if they are nested.
            parcels = {key: self._freeze(value) for key, value in {id(v): v for v in each.values}.items()}
            self._own.append([parcels[id(value)] for value in each.values])
        tops = (
            value for each in self._named.values() for value in (each.values if isinstance(each, PerRank) else [each])
        )
        self.refs = list({value for value in tops if isinstance(value, ray.ObjectRef)})
        del self._named, self._per_rank

    def tasks(self, verb: Verb, target: str | None, keep_as: str | None = None) -> list[Task]:
        shape, answering = self.shape, set(self._answering(verb))
        idle, stepping = Task(Verb.NOTHING, shape.text), verb is Verb.STEP
        return [
            idle
            if shape.replica_of[rank] in self.left_out
            else Task(
                verb, shape.text, target, keep_as, None if stepping else self._common,
                () if stepping else [each[rank] for each in self._own], rank in answering,
            )
            for rank in range(shape.size)
        ]  # fmt: skip

    def result(self, replies: Sequence[Reply], verb: Verb = Verb.CALL) -> Any:
        values = [self._decode(rank, replies[rank]) for rank in self._answering(verb)]
        if verb is Verb.SPAWN or self.mark.kind == "one":
            return values[0]
        return rows.join(values) if self.mark.kind == "split" and self.mark.join == "cat" and values else values

    def step(self, replies: Sequence[Reply]) -> Any:
        """The next value of a stream, or END. In a split stream a replica may end before the others."""
        ended = [rank for rank, reply in enumerate(replies) if reply.outcome is Outcome.EXHAUSTED]
        if len(ended) == len(replies):
            return END
        replicas = {self.shape.replica_of[rank] for rank in ended}
        going = [rank for rank, reply in enumerate(replies) if reply.outcome is not Outcome.EXHAUSTED]
        if ended and (self.mark.kind != "split" or any(self.shape.replica_of[rank] in replicas for rank in going)):
            raise CollectiveMismatch(
                f"The stream of {self.name} ended on {name_ranks(ended)} but not on {name_ranks(going)}. "
                "Yield equally often on every rank.",
                ranks=ended, calls={**dict.fromkeys(ended, "returned"), **dict.fromkeys(going, "yielded")},
            )  # fmt: skip
        self.left_out |= replicas
        return self.result(replies)

    def _answering(self, verb: Verb) -> Sequence[int]:
        if verb is Verb.SPAWN or self.mark.kind == "one":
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
        bounds = rows.share_bounds(rows.count_rows(batch), self.shape.layout.dp)
        for name, (holder, key) in places.items():
            shares = [rows.cut(batch[name], start, stop) for start, stop in bounds]
            holder[key] = PerRank(tuple(shares[replica] for replica in self.shape.replica_of))
        if self.mark.empty == "skip":
            self.left_out = {replica for replica, (start, stop) in enumerate(bounds) if start == stop}

    def _substitute(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, PerRank):
            if len(value.values) != self.shape.size:
                raise UsageError(f"per_rank has {len(value.values)} values, but the world has {self.shape.size} ranks.")
            if value not in self._per_rank:
                self._per_rank.append(value)
            return "own", self._per_rank.index(value)
        if key := self._key_of(value):
            self.objects.add(key)
            self._handles.append(value)
            return "handle", key
        return None

    def _freeze(self, value: Any) -> Any:
        try:
            parcel = codec.encode(value, self._substitute)
        except UsageError:
            raise
        except Exception as error:
            culprit = next((name for name, each in self._named.items() if not self._pickles(each)), None)
            raise SerializationError(
                f"Cannot send {culprit or 'the code, or something that it refers to,'} of {self.name} to the ranks: "
                f"{describe_exception(error)}. Make such an object on the ranks, and pass what it takes to make it."
            ) from error
        return codec.freeze(parcel)

    def _pickles(self, value: Any) -> bool:
        try:
            codec.encode(value.values if isinstance(value, PerRank) else value, self._substitute)
        except Exception:
            return False
        return True

    def _decode(self, rank: int, reply: Reply) -> Any:
        if reply.outcome is Outcome.UNSENDABLE:
            raise SerializationError(
                f"{self.name} ran, but rank {rank} cannot send back its result, a {reply.value}. "
                "Return plain data, and keep such an object on the ranks with world.spawn.",
                rank=rank,
            )
        try:
            return codec.decode(reply.value)
        except Exception as error:
            message = f"{self.name} ran, but rank {rank}'s result cannot be read here: {describe_exception(error)}."
            raise SerializationError(message, rank=rank) from error
