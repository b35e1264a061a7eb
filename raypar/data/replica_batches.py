"""`batches`: one rank of each dp replica reads an iterable, and its peers get each item."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from raypar.data.distributed_sampler import Sampler
from raypar.errors import CheckpointError, UsageError
from raypar.nn.collectives import mappings
from raypar.rank.state import current
from raypar.rows.batches import without_rows
from raypar.rows.columns import is_a


def batches(source: Iterable[Any], *, drop_last: bool = False) -> Batches:
    """Iterate over this replica's data on all its ranks. Call it on every rank, with a different source for each replica.

    Only the replica's first rank reads `source`, so it may shuffle, augment or stream. All replicas end together: one
    that runs out early gets batches of no rows until the last has.

    Args:
        source: An iterable, such as a `DataLoader` on `raypar.data.sampler`, or a shard of a Ray dataset.
        drop_last: End as soon as the first replica runs out, and leave the others' last batches out.
    """
    return Batches(source, drop_last)


class Batches:
    """What `raypar.data.batches` returns. Each iteration reads the source anew."""

    def __init__(self, source: Any, drop_last: bool) -> None:
        if is_a(source, "ray.data", "Dataset"):
            raise UsageError(
                "Every replica would read this whole Ray dataset. Pass it to a method marked @raypar.split."
            )
        self._source = source
        self._drop_last = drop_last
        self._me = current()
        self._steps = 0
        self._resuming = False

    def __iter__(self) -> Iterator[Any]:
        return _BatchIterator(self)

    def state_dict(self) -> dict[str, Any]:
        """How far this iteration has come. With a sampler save its state instead, which also holds at another dp."""
        return {"steps": self._steps, "replicas": self._me.size("dp")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration reads past that many items first. The source must give the same items as before."""
        if state["steps"] and state["replicas"] != self._me.size("dp"):
            raise CheckpointError(
                f"This position was saved at dp={state['replicas']}, and means nothing at dp={self._me.size('dp')}. "
                "Use the same dp, or begin the next epoch. The position of raypar.data.sampler holds at any dp."
            )
        self._steps = state["steps"]
        self._resuming = True

    def _sampler(self) -> Sampler | None:
        holders = getattr(self._source, "batch_sampler", None), self._source
        return next(
            (sampler for holder in holders if isinstance(sampler := getattr(holder, "sampler", None), Sampler)), None
        )


class _BatchIterator:
    """One iteration. It is no generator, so that a stateful object may hold it."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._replicas: int | None = None  # From its first item on.
        self._has_ended = False
        self._reading: Iterator[Any] | None = None  # On the replica's first rank.

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batches, me = self._batches, self._batches._me
        if self._has_ended:
            raise StopIteration
        if self._replicas is None:
            batches._steps = batches._steps if batches._resuming else 0
            batches._resuming, self._replicas = False, me.size("dp")
        if self._replicas != me.size("dp") and batches._sampler() is None:
            raise UsageError(
                "This pass began at another dp, and means nothing now. Begin anew, or use raypar.data.sampler."
            )
        peers = me.host_group("tp", "cp", "pp")
        found = self._from_first(self._read(me.host_group("dp")) if peers.rank() == 0 else [], peers)
        self._has_ended = not found
        batches._steps = batches._steps + 1 if found else 0
        if not found:
            raise StopIteration
        return found[0]

    def _read(self, readers: ProcessGroup) -> list[Any]:
        """The source's next item, unless all replicas are to end."""
        batches = self._batches
        if self._reading is None:
            source = batches._source
            self._reading = iter(source.iter_batches() if is_a(source, "ray.data", "DataIterator") else source)
            collections.deque(itertools.islice(self._reading, batches._steps), 0)
        found = list(itertools.islice(self._reading, 1))
        count = torch.tensor(len(found), device="cpu")
        mappings.all_reduce(count, readers)
        if 0 < count < readers.size() and not batches._drop_last:
            return _filled_up(found, readers)
        return found if count == readers.size() else []

    def _from_first(self, found: list[Any], peers: ProcessGroup) -> list[Any]:
        """Broadcast the reader's item within the replica.

        The peers' samplers follow the reader's, so that a checkpoint has one position for the replica.
        """
        if peers.size() == 1:
            return found
        sampler = self._batches._sampler()
        shared: list[Any] = [found, None if sampler is None else sampler._progress()]
        dist.broadcast_object_list(shared, group=peers, group_src=0)
        if peers.rank() and sampler is not None and shared[1]:
            sampler._follow(*shared[1])
        return list(shared[0])


def _filled_up(found: list[Any], readers: ProcessGroup) -> list[Any]:
    """A replica that has run out gets a batch like another's, with no rows."""
    try:
        empty = [without_rows(batch) for batch in found]
    except UsageError:
        empty = []
    everyones: list[Any] = [None] * readers.size()
    dist.all_gather_object(everyones, empty, group=readers)
    if not (like := [sample for theirs in everyones for sample in theirs]):
        raise UsageError(
            "One replica's data has ended before another's, and cannot be filled up with batches of no rows, since its "
            "items have no rows. Yield batches, or pass drop_last=True to leave the others' last items out."
        )
    return found or like[:1]
