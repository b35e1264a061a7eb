"""Which slices of a tensor each rank of a tp or etp group holds."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds

Span = tuple[int, int]
Spans = tuple[tuple[Span, ...], ...]  # By rank.


class CopiedSpans(NamedTuple):
    """The spans of a tensor that several ranks hold, laid end to end."""

    dim: int
    length: int
    places: list[tuple[int, int, int]]  # Of this rank's: where each starts in its tensor and among all, and its length.


@dataclass(frozen=True)
class Shard:
    """Which part of a whole tensor each rank of a group holds.

    A rank's tensor is its spans of the whole along `dim`, end to end. Several ranks may hold one span.
    """

    shape: tuple[int, ...]
    dim: int
    spans: Spans
    index: int  # This rank, in its group.
    experts: Span | None = None  # Of stacked experts, this ep rank's along dim 0. The group is then etp.

    @cached_property
    def sizes(self) -> list[int]:
        """Each rank's length along `dim`."""
        return [sum(stop - start for start, stop in spans) for spans in self.spans]

    @cached_property
    def holders(self) -> dict[Span, list[int]]:
        """The whole in pieces, each with the ranks that hold it. The first of them counts as its owner."""
        cuts = sorted({edge for spans in self.spans for span in spans for edge in span})
        return {
            (start, stop): [rank for rank, spans in enumerate(self.spans) if any(a <= start < b for a, b in spans)]
            for start, stop in itertools.pairwise(cuts)
        }

    @cached_property
    def copied(self) -> list[Span]:
        """The spans that more than one rank holds."""
        return [span for span, ranks in self.holders.items() if len(ranks) > 1]

    def copies(self) -> CopiedSpans:
        """Say where this rank's share of the `copied` spans lies."""
        own = dict(self.pieces())
        starts = list(itertools.accumulate((stop - start for start, stop in self.copied), initial=0))
        places = [
            (own[span], at, span[1] - span[0]) for span, at in zip(self.copied, starts, strict=False) if span in own
        ]
        return CopiedSpans(self.dim, starts[-1], places)

    def pieces(self, owned: bool = False) -> Iterator[tuple[Span, int]]:
        """This rank's pieces, and where each starts in its tensor."""
        at = 0
        for span, ranks in self.holders.items():
            if self.index in ranks:
                if not owned or ranks[0] == self.index:
                    yield span, at
                at += span[1] - span[0]

    def part_of(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part."""
        own = whole if self.experts is None else whole[slice(*self.experts)]
        parts = [own.narrow(self.dim, start, stop - start) for start, stop in self.spans[self.index]]
        shape = list(own.shape)
        shape[self.dim] = self.sizes[self.index]
        return own.new_empty(shape) if own.is_meta else torch.cat(parts, self.dim)

    def cut(self, whole: nn.Parameter) -> nn.Parameter:
        """Return this rank's part of a whole parameter, as a new parameter."""
        return nn.Parameter(self.part_of(whole.detach()), whole.requires_grad)


def units_needed(count: int, heads: int, ranks: int) -> list[Sequence[int]]:
    """Say which of `count` units serves each of a rank's `heads`. Fewer units than heads serve a group each."""
    if heads < ranks:
        raise UsageError(f"{heads} heads or columns cannot be shared among {ranks} ranks. Use tp={heads} or less.")
    if count < 1 or heads % count:
        raise UsageError(f"{count} key-value heads cannot serve {heads} query heads in equal groups.")
    if count == heads:  # An MLP has tens of thousands.
        return [range(start, stop) for start, stop in share_bounds(heads, ranks)]
    return [[head // (heads // count) for head in range(start, stop)] for start, stop in share_bounds(heads, ranks)]


def spans_for(parts: Sequence[int], heads: int, unit: int, ranks: int) -> Spans:
    """Spans of a dimension that is `parts` fused end to end, each a number of units."""
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    for offset, count in zip(itertools.accumulate(parts, initial=0), parts, strict=False):
        for own, needed in zip(spans, units_needed(count, heads, ranks), strict=True):
            own.append(((offset + needed[0]) * unit, (offset + needed[-1] + 1) * unit))
    return tuple(map(tuple, spans))


def even_groups(needed: Sequence[int]) -> Sequence[int]:
    """Attention kernels want equal groups. These are a rank's units, counted from 0, repeated until they are.

    >>> even_groups([1, 2, 2, 2]), even_groups([0, 0, 1, 1])
    ([0, 1, 1, 1], [0, 1])
    """
    if isinstance(needed, range):
        return range(len(needed))
    return [unit - needed[0] for unit in needed[:: math.gcd(*Counter(needed).values())]]


def unit_columns(units: Sequence[int], unit: int) -> Tensor:
    """Turn the numbers of units, such as heads, into the indices of their features."""
    return (torch.tensor(units, device="cpu")[:, None] * unit + torch.arange(unit, device="cpu")).flatten()
