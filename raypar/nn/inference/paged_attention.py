"""Attention of packed tokens over the paged cache, with torch's own kernels.

Those need rectangles, so each layer gathers its sequences' keys and values into a padded batch. Sequences of very
different sizes, such as a prompt's chunk beside single tokens, go in separate batches.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raypar.nn.collectives import host
from raypar.nn.inference.scheduler import Segment

MOST_PADDING = 3  # A sequence may cost this many times as much in a batch as it would alone.
MOST_KEYS = 1 << 17  # In one batch, unless one sequence has more. This bounds the memory for gathering.
FEW_KEYS = 128  # Fewer cost about as much.
GATHER_COST = 8  # Gathering a key costs as much as attending to it with this many queries.

Use = tuple[int, int]  # A layer's number, and how often it has attended before in the same pass.
Cache = dict[Use, Tensor]  # Each is [slots, heads, the key's size and the value's].


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention, beside the tensors."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # One logit for each head, which takes a share of the attention and has no value.


class Attention(Protocol):
    """The attention that the engine gives a model in the place of its own."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """From [1, heads, tokens, size] each, to [1, tokens, heads, size]."""


class CacheProbe:
    """An attention for a pass over one token, which finds out what the cache must hold."""

    def __init__(self) -> None:
        self.forms: Cache = {}  # With no slots.
        self._uses: Counter[int] = Counter()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.forms[layer, self._uses[layer]] = torch.cat((key, value), -1)[:0, :, 0]
        self._uses[layer] += 1
        return value.repeat_interleave(query.size(1) // value.size(1), 1).transpose(1, 2)


class _PaddedBatch(NamedTuple):
    """Sequences of like sizes that attend in one kernel."""

    queries: Tensor | None  # Their places among the packed tokens, or None if they are all of those, in order.
    slots: Tensor
    mask: Tensor  # [sequences, 1, queries, keys], to be added.


class PagedAttention:
    """The attention of one microbatch. Each layer stores its new keys and values in the cache, and attends to all there."""

    def __init__(self, cache: Cache, segments: Sequence[Segment], device: torch.device) -> None:
        self._cache = cache
        self._segments = segments
        self._device = device
        self._firsts = np.cumsum([0, *(segment.size for segment in segments)])
        self._new_slots = self._upload(
            np.concatenate([segment.request.slots[segment.start : segment.stop] for segment in segments])
        )
        self._plans: dict[int | None, tuple[list[_PaddedBatch], Tensor | None]] = {}  # By window.
        self._uses: Counter[int] = Counter()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        kept = self._cache[layer, self._uses[layer]]
        self._uses[layer] += 1
        kept.index_copy_(0, self._new_slots, torch.cat((key, value), -1)[0].transpose(0, 1).to(kept.dtype))
        if options.window not in self._plans:
            self._plans[options.window] = self._plan(options.window, query.dtype)
        batches, order = self._plans[options.window]
        packed = query[0].transpose(0, 1)
        outputs = []
        for queries, slots, mask in batches:
            asking = packed if queries is None else packed.index_select(0, queries)
            seen = kept.index_select(0, slots).view(len(mask), -1, *kept.shape[1:]).transpose(1, 2)
            keys, values = seen.split_with_sizes((key.size(3), value.size(3)), 3)
            outputs.append(_attend(asking.unflatten(0, (len(mask), -1)), keys, values, mask, options))
        return (outputs[0] if order is None else torch.cat(outputs).index_select(0, order))[None]

    def _plan(self, window: int | None, dtype: torch.dtype) -> tuple[list[_PaddedBatch], Tensor | None]:
        """The batches, and where each packed token is among their outputs."""
        segments = self._segments
        oldest = [max(0, segment.start + 1 - window) if window else 0 for segment in segments]
        shapes = [(segment.size, segment.stop - first) for segment, first in zip(segments, oldest, strict=True)]
        is_plain = len(groups := group(shapes)) == 1 and len({segment.size for segment in segments}) == 1
        batches = []
        order = np.empty(self._firsts[-1], np.int64)
        done = 0
        for members in groups:
            tokens, keys = np.max([shapes[at] for at in members], 0)
            # Padding repeats a sequence's last query and first key, since other slots may hold anything, even NaN.
            offsets = np.minimum(np.arange(tokens), [[segments[at].size - 1] for at in members])
            slots = np.empty((len(members), keys), np.int64)
            for row, at in zip(slots, members, strict=True):
                own = segments[at].request.slots[oldest[at] : segments[at].stop]
                row[: len(own)], row[len(own) :] = own, own[0]
                order[self._firsts[at] : self._firsts[at + 1]] = np.arange(done, done + segments[at].size)
                done += tokens
            newest = self._upload(offsets + np.array([[segments[at].start - oldest[at]] for at in members]))
            age = newest[:, None, :, None] - torch.arange(keys, device=self._device)
            mask = torch.zeros_like(age, dtype=dtype).masked_fill_((age < 0) | (age >= (window or keys)), -math.inf)
            queries = None if is_plain else self._upload((self._firsts[members, None] + offsets).ravel())
            batches.append(_PaddedBatch(queries, self._upload(slots.ravel()), mask))
        return batches, None if is_plain else self._upload(order)

    def _upload(self, numbers: np.ndarray) -> Tensor:
        return host.upload(torch.from_numpy(numbers), self._device)


def group(shapes: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Batches of the indices of `shapes`, which are numbers of queries and of keys.

    >>> group([(1, 140), (200, 4000), (1, 170), (1, 3000)])
    [[1], [3], [0, 2]]
    """

    def cost(queries: int, keys: int) -> int:
        return (queries + GATHER_COST) * max(keys, FEW_KEYS)

    groups: list[list[int]] = []
    largest: list[tuple[int, int]] = []
    for at in sorted(range(len(shapes)), key=lambda at: -cost(*shapes[at])):
        for index, members in enumerate(groups):
            queries, keys = map(max, zip(largest[index], shapes[at], strict=True))
            if cost(queries, keys) <= MOST_PADDING * cost(*shapes[at]) and keys * (len(members) + 1) <= MOST_KEYS:
                members.append(at)
                largest[index] = queries, keys
                break
        else:
            groups.append([at])
            largest.append(shapes[at])
    return [sorted(group) for group in groups]


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend with one padded batch.

    `query` is [sequences, tokens, heads, size], and the result [sequences·tokens, heads, size].
    """
    (count, tokens, heads, size) = query.shape
    if options.softcap is not None or options.sinks is not None:
        return _attend_by_hand(query, keys, values, mask, options)
    if tokens == 1:  # Query heads that share a key-value head are attended as one head's tokens.
        query = query.reshape(count, keys.size(1), -1, size)
        found = functional.scaled_dot_product_attention(query, keys, values, mask, scale=options.scale)
        return found.reshape(count, heads, -1)
    if query.is_cuda:  # Its fused kernels take shared heads or a mask, but not both.
        keys, values = (tensor.repeat_interleave(heads // tensor.size(1), 1) for tensor in (keys, values))
    found = functional.scaled_dot_product_attention(
        query.transpose(1, 2), keys, values, mask, scale=options.scale, enable_gqa=heads > keys.size(1)
    )
    return found.transpose(1, 2).flatten(0, 1)


def _attend_by_hand(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend with matrix products, since torch's attention can neither cap its logits nor add sinks."""
    shared = query.unflatten(2, (keys.size(1), -1))
    logits = torch.einsum("sqhgd,shkd->shgqk", shared, keys).flatten(1, 2) * (options.scale or query.size(3) ** -0.5)
    if options.softcap is not None:
        logits = (logits / options.softcap).tanh() * options.softcap
    logits = (logits + mask).to(torch.promote_types(logits.dtype, torch.float32))
    total = logits.logsumexp(3, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.view(-1, 1, 1).to(total.dtype))
    weights = (logits - total).exp().to(values.dtype).unflatten(1, (keys.size(1), -1))
    return torch.einsum("shgqk,shkd->sqhgd", weights, values).flatten(2, 3).flatten(0, 1)
