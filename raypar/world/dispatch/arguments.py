"""Pickling a call's arguments at the moment it is made, so that later changes to them do not reach the ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ray

from raypar.errors import SerializationError, UsageError, describe_exception
from raypar.protocol.calls import Argument, Recut
from raypar.protocol.payloads import INLINE_BYTES, AnyPayload, SharedPayload
from raypar.protocol.refs import Ref
from raypar.rank.marks import PerRank
from raypar.rpc import actors, codec
from raypar.rpc.deferred import Deferred, result_from
from raypar.rpc.functions import FunctionPickler
from raypar.rpc.segment_pool import SegmentPool
from raypar.world.future import Future


class Sender(Protocol):
    """What pickling a call needs from the session."""

    pool: SegmentPool
    functions: FunctionPickler

    def key_of(self, value: Any) -> str | None: ...
    def shares_memory(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class Shares(PerRank):
    """An argument that has been split. The fields are those of a `Recut`."""

    ranks: Sequence[int]  # One of each replica.
    parameter: str
    columns: frozenset[str]


class PackedArguments:
    """One call's pickled arguments: a payload that all ranks get, and one more for each per-rank value."""

    def __init__(
        self,
        sender: Sender,
        name: str,
        size: int,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lasting: bool,
    ) -> None:
        """`function` is None if it travels apart. `lasting` arguments are kept, to be sent again after a restart."""
        self.handles: dict[str, Any] = {}  # By key. Holding them keeps their objects alive until the call has run.
        self.size = 0  # Bytes.
        self.has_refs = False  # Their values may be gone by the time of a replay.
        self._sender = sender
        self._name = name
        self._size = size
        self._lasting = lasting
        self._segments: list[SharedPayload] = []
        self._apart: list[PerRank | Future] = []  # Each has a payload of its own, after the common one.
        try:
            self._common = self._pack((function, args, kwargs))
            # The list grows meanwhile, if they are nested.
            self._own = [
                self._pack_for_each_rank(argument) if isinstance(argument, PerRank) else [] for argument in self._apart
            ]
        except UsageError:
            raise
        except Exception as error:
            raise self._unsendable(args, kwargs, error) from error
        self.futures = {index: argument for index, argument in enumerate(self._apart) if isinstance(argument, Future)}
        self._portable: list[Argument | None] = [
            Recut([own[rank] for rank in argument.ranks], argument.parameter, argument.columns)
            if isinstance(argument, Shares)
            else None
            for argument, own in zip(self._apart, self._own, strict=True)
        ]
        self.has_refs |= bool(self.futures)
        self._apart = []
        self.refs = _refs_among([*args, *kwargs.values()])

    @property
    def differ_by_rank(self) -> bool:
        return bool(self._own)

    def for_rank(self, rank: int) -> list[AnyPayload]:
        return [self._common, *(values[rank] for values in self._own)]

    def for_any_rank(self) -> list[Argument] | None:
        """Return the payloads in a form for any rank of any layout; or None if some were given for each rank."""
        known = [recut for recut in self._portable if recut is not None]
        return [self._common, *known] if len(known) == len(self._portable) else None

    def add_results(self) -> None:
        """Once its `futures` have succeeded, tell the ranks where their results are."""
        while self.futures:
            index, future = self.futures.popitem()
            result = Deferred(result_from, future._delivery().combine, future.refs())
            self._own[index] = [self._pack(result)] * self._size
            self._portable[index] = self._own[index][0]

    def recycle(self) -> None:
        """Give the shared memory back. Once the call has succeeded, no rank is still reading it."""
        if self._segments:
            self._sender.pool.recycle(self._segments)

    def _pack_for_each_rank(self, per_rank: PerRank) -> list[AnyPayload]:
        distinct = {id(value): value for value in per_rank.values}
        payloads = {key: self._pack(value) for key, value in distinct.items()}
        return [payloads[id(value)] for value in per_rank.values]

    def _pack(self, value: Any) -> AnyPayload:
        """Pickle one value: inline if it is small, and otherwise into shared memory or Ray's object store."""
        payload = codec.encode(value, self._substitute)
        self.size += payload.size
        self.has_refs |= bool(payload.refs)
        if payload.size <= INLINE_BYTES:
            return payload.copy()
        # Either way it is written once, however many ranks read it.
        if not self._lasting and self._sender.shares_memory() and (shared := self._sender.pool.write(payload)):
            self._segments.append(shared)
            return shared
        return actors.put(payload)

    def _substitute(self, value: Any) -> codec.Placeholder | None:
        """Return the placeholder for a handle, a future or a per-rank value; None for anything else."""
        if isinstance(value, PerRank) and len(value.values) != self._size:
            raise UsageError(f"per_rank has {len(value.values)} values, but the world has {self._size} ranks.")
        if isinstance(value, PerRank | Future):
            if value not in self._apart:
                self._apart.append(value)
            return codec.PerRankValue(1 + self._apart.index(value))
        if key := self._sender.key_of(value):
            self.handles[key] = value
            return codec.SpawnedObject(key)
        return None

    def _unsendable(self, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception) -> SerializationError:
        """Make the error for arguments that cannot be pickled, and name the one at fault."""
        named = {**{f"argument {index + 1}": arg for index, arg in enumerate(args)}, **kwargs}
        culprit = next((name for name, value in named.items() if not self._can_pickle(value)), None)
        return SerializationError(
            f"Cannot send {culprit or 'the code, or something that it refers to,'} of {self._name} to the ranks: "
            f"{describe_exception(error)}. Make such an object on the ranks, and pass what it takes to make it."
        )

    def _can_pickle(self, value: Any) -> bool:
        try:
            codec.encode(value.values if isinstance(value, PerRank) else value, self._substitute)
        except Exception:
            return False
        return True


def _refs_among(arguments: Sequence[Any]) -> list[Ref[Any]]:
    """List the object refs that a call must wait for.

    As with Ray's own calls, only a ref that is itself an argument is waited for and replaced by its value.
    """
    values = (
        value for argument in arguments for value in (argument.values if isinstance(argument, PerRank) else (argument,))
    )
    return list({value for value in values if isinstance(value, ray.ObjectRef)})
