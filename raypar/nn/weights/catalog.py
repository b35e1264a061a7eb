"""Which rank holds which block of each tensor, and which blocks must move to fill other ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.nn.collectives import mappings
from raypar.nn.shards.inventory import LocalShard
from raypar.nn.weights.state import TensorMeta

Box = tuple[tuple[int, int], ...]  # A start and a stop in each dimension.
Blocks = dict[str, dict[Box, Tensor]]  # By key.


class Listing(NamedTuple):
    """What one rank tells the others. It is made of plain tuples, since each rank unpickles those of all."""

    boxes: dict[str, tuple[tuple[int, ...], torch.dtype, tuple[Box, ...]]]  # By key, after the whole's shape and type.

    @classmethod
    def of(cls, held: Mapping[str, LocalShard], blocks: Blocks) -> Listing:
        return cls({key: (shard.shape, shard.tensor.dtype, tuple(blocks[key])) for key, shard in held.items()})


class Catalog:
    """The blocks that the ranks of a group hold between them. All of them make it together.

    With `owned`, the blocks of any two ranks are either the same or apart.
    """

    def __init__(self, held: Mapping[str, LocalShard], group: ProcessGroup, owned: bool) -> None:
        self.own = boxes_of(held, owned)
        self.forms: dict[str, TensorMeta] = {}
        self.holders: defaultdict[str, defaultdict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, listing in enumerate(mappings.all_objects(Listing.of(held, self.own), group)):
            for key, (shape, dtype, boxes) in listing.boxes.items():
                if key not in self.forms:
                    self.forms[key] = TensorMeta(shape, dtype)
                for box in boxes:
                    self.holders[key][box].append(rank)


class Move(NamedTuple):
    """One box of one tensor, on its way from one rank to another."""

    key: str
    box: Box
    source: int
    target: int


def moves_of(rank: int, offered: Catalog, wanted: Catalog) -> Iterator[Move]:
    """Yield the moves that fill the `wanted` blocks from the `offered` ones.

    Those that `rank` takes part in, in an order that holds for all ranks. A rank takes what it can from itself. The
    ranks that hold copies of a block take turns in sending it.
    """
    for number, (key, needers) in enumerate(wanted.holders.items()):
        holders = offered.holders[key]
        own = {box: holders[box] for box in holders if rank in holders[box]}
        for turn, (needed, targets) in enumerate(needers.items(), number):
            for held, sources in (holders if rank in targets else own).items():
                if (common := overlap(needed, held)) is None:
                    continue
                if rank in targets and rank in sources:
                    yield Move(key, common, rank, rank)
                for at, target in enumerate(sorted(set(targets).difference(sources)), turn):
                    if rank in (source := sources[at % len(sources)], target):
                        yield Move(key, common, source, target)


def overlap(first: Box, second: Box) -> Box | None:
    """Return the box that two have in common, or None."""
    common = []
    for (start, stop), (other_start, other_stop) in zip(first, second, strict=True):
        if stop <= other_start or other_stop <= start:
            return None
        common.append((max(start, other_start), min(stop, other_stop)))
    return tuple(common)


def boxes_of(held: Mapping[str, LocalShard], owned: bool) -> Blocks:
    """Return the blocks of each tensor, by their boxes in the whole."""

    def box(offsets: tuple[int, ...], data: Tensor) -> Box:
        return tuple((start, start + size) for start, size in zip(offsets, data.shape, strict=True))

    return {key: {box(*block): block.data for block in shard.blocks(owned)} for key, shard in held.items()}


def view_of(blocks: Mapping[Box, Tensor], box: Box) -> Tensor:
    """`box` of the whole tensor, which lies within one of `blocks`."""
    outer = next(block for block in blocks if overlap(block, box) == box)
    return blocks[outer][tuple(slice(b[0] - o[0], b[1] - o[0]) for o, b in zip(outer, box, strict=True))]
