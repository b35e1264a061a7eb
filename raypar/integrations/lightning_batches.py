"""Sharing a DataLoader's batches out over the replicas, so that together they take one process's, each row once."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, cast

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.rank.context import Rank

BATCHES_PER_MESSAGE = 1024


class ReplicaBatchSampler:
    """This replica's share of each of rank 0's batches, which are dp times as large as the loader's.

    A last batch may have fewer rows than there are replicas. In training, those without then run another's row, which
    `fillers` marks so that it counts for nothing. In evaluation, those rows join the batch before.
    """

    def __init__(self, loader: DataLoader[Any], me: Rank, is_training: bool) -> None:
        if loader.batch_size is None:
            raise UsageError(
                "raypar's Strategy shares out the rows of a DataLoader that has a batch_size. For a batch_sampler of your "
                "own, pass use_distributed_sampler=False, and share by raypar.current().coords.dp."
            )
        self.sampler = loader.sampler  # Lightning tells it the epoch.
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.fillers: deque[bool] = deque()  # For each batch that has been read ahead.
        self._me = me
        self._whole = BatchSampler(loader.sampler, loader.batch_size * me.size("dp"), loader.drop_last)
        rest = len(cast(Sized, self.sampler)) % self._whole.batch_size
        self._joins_last = (
            not is_training and not loader.drop_last and len(self._whole) > 1 and 0 < rest < me.size("dp")
        )

    def __len__(self) -> int:
        return len(self._whole) - self._joins_last

    def __iter__(self) -> Iterator[list[int]]:
        self.fillers.clear()
        batches = self._of_rank_0()
        for number, batch in enumerate(batches, 1):
            if self._joins_last and number == len(self):
                batch += next(batches)
            own = batch[slice(*share_bounds(len(batch), self._me.size("dp"))[self._me.coords.dp])]
            self.fillers.append(not own)
            yield own or batch[:1]

    def _of_rank_0(self) -> Iterator[list[int]]:
        """A sampler may draw from any generator, so only one rank runs it."""
        source = iter(self._whole if self._me.rank == 0 else ())
        for _ in range(0, len(self._whole), BATCHES_PER_MESSAGE):
            told = [list(itertools.islice(source, BATCHES_PER_MESSAGE))]
            dist.broadcast_object_list(told, group=self._me.host_group(), group_src=0)
            yield from told[0]


def with_batch_sampler(loader: DataLoader[Any], batch_sampler: ReplicaBatchSampler) -> DataLoader[Any]:
    """Return a copy of a loader, of its own class, that takes these batches."""
    loader = copy.copy(loader)
    vars(loader)["batch_sampler"] = batch_sampler
    return loader
