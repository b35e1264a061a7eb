"""Arguments that a rank works out as it unpickles them, so that their data never passes through the caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raypar.protocol.refs import Ref
from raypar.rank.state import current
from raypar.rows.batches import Batch
from raypar.rpc import actors, codec


class Deferred:
    """Arrives as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def result_from(combine: Callable[[list[Any]], Any], refs: Sequence[Ref[Any]]) -> Any:
    """A call's result, from those of its ranks."""
    return combine([actors.get(ref) for ref in refs])


def share_of(arguments: Mapping[str, Any], weights: Callable[..., Any] | None) -> dict[str, Any]:
    """Split arguments on the rank, and return this replica's share."""
    me = current()
    batch = Batch({name: codec.fetch(value) for name, value in arguments.items()}, me.geometry.dp)
    share = batch.cut(*batch.bounds(weights)[me.coords.dp])
    copied: dict[str, Any] = codec.decode(codec.encode(share))  # A view would keep the whole batch in memory.
    return copied
