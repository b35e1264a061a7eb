"""Attention of packed tokens over the paged cache.

Where FlashAttention is to be had, it takes them all at once. Other kernels need rectangles, so sequences of like sizes
attend together, padded. Those of very different sizes, such as a prompt's chunk beside single tokens, go in separate batches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raypar.nn.collectives import host
from raypar.nn.inference import flash_attention
from raypar.nn.inference.attention_kernels import PaddedBatch
from raypar.nn.inference.cache_layout import CacheLocation, KVCacheSpec, Use
from raypar.nn.inference.pages import FLASH_PAGE_TOKENS
from raypar.nn.inference.requests import Segment
from raypar.nn.layers.causal_attention import AttentionOptions

MOST_PADDING = 3  # A batch's queries, and its keys, are at most so many times any member's.
MOST_KEYS = 1 << 17  # In one batch, unless one sequence has more. This bounds the memory for gathering.
FEW_KEYS = 128  # Fewer cost about as much.

Numbers = NDArray[np.int64]


class Attention(Protocol):
    """The attention that the engine gives a model in the place of its own."""

    def __call__(self, layer: int, query: Tensor, new: Tensor, options: AttentionOptions) -> Tensor:
        """All are [tokens, heads, size]. `new` has each token's key, and then its value."""


class CacheProbe:
    """An attention for a pass over one token, which finds out what the cache must hold."""

    def __init__(self) -> None:
        self.needs: dict[Use, KVCacheSpec] = {}
        self._uses: Counter[int] = Counter()

    def __call__(self, layer: int, query: Tensor, new: Tensor, options: AttentionOptions) -> Tensor:
        takes_flash = flash_attention.is_available(query, new, options)
        self.needs[layer, self._uses[layer]] = KVCacheSpec(new[:0], options.window or None, takes_flash)
        self._uses[layer] += 1
        return new[..., query.size(2) :].repeat_interleave(query.size(1) // new.size(1), 1)


class PagedCache(NamedTuple):
    """The cache, as one model sees it."""

    tensors: Sequence[Tensor]  # Each is [slots, heads, the key's size and the value's].
    locations: Mapping[Use, CacheLocation]
    page_tokens: int


class _GroupPlan(NamedTuple):
    """How the layers of one group attend."""

    new_slots: Tensor
    batches: Sequence[
        tuple[Tensor | None, PaddedBatch | flash_attention.FlashBatch]
    ]  # With the places of its queries, or None for all, in order.
    order: Tensor | None  # Where each packed token is among the batches' outputs.


class PagedAttention:
    """The attention of one microbatch. Each layer stores its new keys and values in the cache, and attends to all there."""

    def __init__(self, pages: PagedCache, segments: Sequence[Segment], device: torch.device) -> None:
        self._pages = pages
        self._requests, starts, stops = zip(*segments, strict=True)
        self._starts, self._stops = np.array(starts), np.array(stops)
        self._device = device
        self._plans: dict[tuple[int, int | None], _GroupPlan] = {}
        self._uses: Counter[int] = Counter()

    def __call__(self, layer: int, query: Tensor, new: Tensor, options: AttentionOptions) -> Tensor:
        kept, (_, batches, order) = self.store(layer, new, options.window)
        outputs = [
            batch.attend(query if queries is None else query.index_select(0, queries), kept, options)
            for queries, batch in batches
        ]
        return outputs[0] if order is None else torch.cat(outputs).index_select(0, order)

    def store(self, layer: int, new: Tensor, window: int | None = None) -> tuple[Tensor, _GroupPlan]:
        """Write a layer's new keys and values to the cache. Returns its tensor there, and how it attends."""
        location = self._pages.locations[layer, self._uses[layer]]
        self._uses[layer] += 1
        if (location.group, window) not in self._plans:
            self._plans[location.group, window] = self._plan(location.group, window)
        kept, plan = self._pages.tensors[location.tensor], self._plans[location.group, window]
        return kept.index_copy_(0, plan.new_slots, new.to(kept.dtype)), plan

    def _plan(self, group: int, window: int | None) -> _GroupPlan:
        starts, stops = self._starts, self._stops
        sizes = stops - starts
        firsts = sizes.cumsum() - sizes  # Among the packed tokens.
        oldest = np.maximum(0, starts + 1 - window) if window else np.zeros_like(starts)
        tables = [request.pages[group] for request in self._requests]
        lengths = np.fromiter(map(len, tables), np.int64, len(tables))
        joined, page_tokens = np.frombuffer(bytearray().join(tables), np.int64), self._pages.page_tokens
        # With all requests' pages end to end, each token has a place, from which its slot follows.
        origins = (lengths.cumsum() - lengths) * page_tokens
        written = ranges(origins + starts, sizes)
        new_slots = self._upload(joined[written // page_tokens] * page_tokens + written % page_tokens)
        if page_tokens == FLASH_PAGE_TOKENS:
            columns = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
            block_table = joined[origins[:, None] // page_tokens + columns]
            return _GroupPlan(
                new_slots, [(None, flash_attention.FlashBatch(block_table, sizes, stops, self._device))], None
            )
        pages = self._upload(joined)
        groups = alike(sizes, stops - oldest)
        is_plain = len(groups) == 1 and sizes.min() == sizes.max()
        batches = []
        order = np.empty(sizes.sum(), np.int64)
        done = 0
        for members in groups:
            size, keys = sizes[members], (stops - oldest)[members]
            # Padding repeats a sequence's last query and last key, since other slots may hold anything, even NaN.
            offsets = np.minimum(np.arange(size.max()), size[:, None] - 1)
            first, last = self._upload(np.stack([origins + oldest, origins + stops - 1])[:, members, None])
            places = (first + torch.arange(keys.max(), device=self._device)).minimum(last)
            slots = pages[places // page_tokens] * page_tokens + places % page_tokens
            newest = self._upload(offsets + (starts - oldest)[members, None])
            queries = None if is_plain else self._upload((firsts[members, None] + offsets).ravel())
            batches.append((queries, PaddedBatch(slots, newest, window)))
            outputs = done + np.arange(len(members)) * size.max()
            order[ranges(firsts[members], size)] = ranges(outputs, size)
            done += offsets.size
        return _GroupPlan(new_slots, batches, None if is_plain else self._upload(order))

    def _upload(self, numbers: Numbers) -> Tensor:
        return host.upload(torch.from_numpy(numbers), self._device)


def ranges(starts: Numbers, sizes: Numbers) -> Numbers:
    """Return so many numbers from each start, end to end.

    >>> ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    found: Numbers = np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
    return found


def alike(queries: Numbers, keys: Numbers) -> list[Numbers]:
    """Return batches of the indices of sequences that have about as many queries, and about as many keys.

    >>> [batch.tolist() for batch in alike(np.array([1, 200, 1, 1]), np.array([140, 4000, 170, 3000]))]
    [[1], [3], [0, 2]]
    """
    costs = np.maximum(keys, FEW_KEYS)
    left = np.lexsort((-costs, -queries))
    batches = []
    while len(left):
        has_like_queries = queries[left] * MOST_PADDING > queries[left[0]]
        most = costs[left][has_like_queries].max()
        members = left[has_like_queries & (costs[left] * MOST_PADDING > most)]
        batches.append(np.sort(members[: max(1, MOST_KEYS // keys[members].max())]))
        left = left[~np.isin(left, batches[-1])]
    return batches
