"""One rank of each replica reads an iterable, and its peers get each item."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from raypar.data.sampling import Sampler
from raypar.errors import CheckpointError, UsageError
from raypar.nn.core import ops
from raypar.nn.core.host import host_group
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
        me = self._me
        peers = host_group(me, "tp", "cp", "pp")
        self._steps = self._steps if self._resuming else 0
        self._resuming = False
        items = self._in_step(host_group(me, "dp")) if peers.rank() == 0 else iter(())
        while found := self._from_first(list(itertools.islice(items, 1)), peers):
            self._steps += 1
            yield found[0]
        self._steps = 0

    def state_dict(self) -> dict[str, Any]:
        """How far this iteration has come. With a sampler save its state instead, which also holds at another dp."""
        return {"steps": self._steps, "replicas": self._me._geometry.dp}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration reads past that many items first. The source must give the same items as before."""
        if state["steps"] and state["replicas"] != self._me._geometry.dp:
            raise CheckpointError(
                f"This position was saved at dp={state['replicas']}, and means nothing at dp={self._me._geometry.dp}. "
                "Use the same dp, or begin the next epoch. The position of raypar.data.sampler holds at any dp."
            )
        self._steps = state["steps"]
        self._resuming = True

    def _from_first(self, found: list[Any], peers: ProcessGroup) -> list[Any]:
        """The peers' samplers follow the reader's, so that a checkpoint has one position for the replica."""
        if peers.size() == 1:
            return found
        holders = getattr(self._source, "batch_sampler", None), self._source
        sampler = next((it for each in holders if isinstance(it := getattr(each, "sampler", None), Sampler)), None)
        shared: list[Any] = [found, None if sampler is None else sampler._progress()]
        dist.broadcast_object_list(shared, group=peers, group_src=0)
        if peers.rank() and sampler is not None and shared[1]:
            sampler._follow(*shared[1])
        return list(shared[0])

    def _in_step(self, readers: ProcessGroup) -> Iterator[Any]:
        """The source's items, as many on every replica."""
        source = self._source.iter_batches() if is_a(self._source, "ray.data", "DataIterator") else self._source
        items = itertools.islice(source, self._steps, None)
        while True:
            found = list(itertools.islice(items, 1))
            count = torch.tensor(len(found), device="cpu")
            ops.all_reduce(count, readers)
            if 0 < count < readers.size() and not self._drop_last:
                found = _filled_up(found, readers)
            elif count < readers.size():
                return
            yield found[0]


def _filled_up(found: list[Any], readers: ProcessGroup) -> list[Any]:
    """A replica that has run out gets a batch like another's, with no rows."""
    try:
        empty = [without_rows(each) for each in found]
    except UsageError:
        empty = []
    everyones: list[Any] = [None] * readers.size()
    dist.all_gather_object(everyones, empty, group=readers)
    if not (like := [each for theirs in everyones for each in theirs]):
        raise UsageError(
            "One replica's data has ended before another's, and cannot be filled up with batches of no rows, since its "
            "items have no rows. Yield batches, or pass drop_last=True to leave the others' last items out."
        )
    return found or like[:1]
