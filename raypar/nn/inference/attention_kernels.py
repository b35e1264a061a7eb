"""Attention of one padded batch of sequences to their slots in the cache.

A step of decoding on a CPU reads the cache in place. All else here gathers its keys and values for torch's fused kernels.
"""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raypar.nn.layers.causal_attention import AttentionOptions

MOST_PAIRS = 1 << 24  # Of a query and a key, that are masked or scored at a time.


class _CacheRows(NamedTuple):
    """Which rows of the cache each query head reads, where a row is one head's key or value."""

    keys: Tensor  # A sparse matrix of query heads by rows, which each layer fills with its logits.
    logits: Tensor  # Its values, as [sequences, heads, 1, keys].
    values: Tensor
    starts: Tensor  # Of each query head's among those.


class PaddedBatch:
    """Sequences of like sizes that attend in one kernel."""

    def __init__(self, slots: Tensor, newest: Tensor, window: int | None) -> None:
        """`slots` is [sequences, keys]. `newest` is [sequences, queries]: which of those keys is each query's own."""
        self._slots = slots
        self._newest = newest
        self._window = window or slots.size(1)
        # The next layer most likely needs the same as this one.
        self._last_mask: tuple[object, Tensor] | None = None
        self._reads: dict[object, _CacheRows] = {}

    def attend(self, query: Tensor, kept: Tensor, options: AttentionOptions) -> Tensor:
        """From [sequences·queries, heads, size], to the same with the size of a value."""
        count, keys = self._slots.shape
        is_plain = query.dtype == kept.dtype == torch.float32 and kept.size(2) == 2 * query.size(2)
        if query.is_cpu and len(query) == count and is_plain and not torch.is_autocast_enabled("cpu"):
            return self._in_place(query, kept, options)
        query = query.unflatten(0, (count, -1))
        seen = kept.index_select(0, self._slots.view(-1)).view(count, keys, *kept.shape[1:]).transpose(1, 2)
        key, value = seen.split_with_sizes((query.size(3), seen.size(3) - query.size(3)), 3)
        is_by_hand = options.softcap is not None or options.sinks is not None
        if query.is_cuda and query.size(1) > 1 and not is_by_hand:  # Its kernels take shared heads or a mask, not both.
            key, value = (tensor.repeat_interleave(query.size(2) // tensor.size(1), 1) for tensor in (key, value))
        step = max(1, MOST_PAIRS // (count * keys * (query.size(2) if is_by_hand else 1)))
        attend = _by_hand if is_by_hand else _fused
        found = [
            attend(query[:, at : at + step], key, value, self._mask(at, at + step, query.dtype), options)
            for at in range(0, query.size(1), step)
        ]
        return (found[0] if len(found) == 1 else torch.cat(found, 1)).flatten(0, 1)

    def _in_place(self, query: Tensor, kept: Tensor, options: AttentionOptions) -> Tensor:
        """Attend with one query for each sequence: a sampled product scores the keys, and a weighted bag sums the values."""
        count, heads, size = query.shape
        if (reads := self._reads.get(form := (heads, kept.shape))) is None:
            reads = self._reads[form] = self._plan_reads(heads, kept)
        rows, scale = kept.view(-1, size), options.scale or size**-0.5
        torch.sparse.sampled_addmm(reads.keys, query.reshape(-1, size), rows.T, beta=0, alpha=scale, out=reads.keys)
        weights = _weights(reads.logits, self._mask(0, 1, query.dtype), options).view(-1)
        return torch.embedding_bag(rows, reads.values, reads.starts, per_sample_weights=weights)[0].view(
            count, heads, size
        )

    def _plan_reads(self, heads: int, kept: Tensor) -> _CacheRows:
        count, keys = self._slots.shape
        shared = torch.arange(heads, device="cpu")[:, None] // (heads // kept.size(1))
        rows = ((self._slots[:, None] * kept.size(1) + shared) * 2).view(-1)
        starts = torch.arange(count * heads + 1, device="cpu") * keys
        with warnings.catch_warnings(action="ignore"):  # torch calls sparse matrices a beta.
            # The product only walks through each head's rows, so they need not be sorted or differ.
            shape = count * heads, 2 * kept.shape[:2].numel()
            pattern = torch.sparse_csr_tensor(
                starts, rows, kept.new_zeros(len(rows)), shape, device="cpu", check_invariants=False
            )
        return _CacheRows(pattern, pattern.values().view(count, heads, 1, keys), rows + 1, starts[:-1])

    def _mask(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Return what is added to some queries' scores: [sequences, 1, queries, keys]."""
        if self._last_mask is None or self._last_mask[0] != (start, stop, dtype):
            newest = self._newest[:, None, start:stop, None]
            places = torch.arange(self._slots.size(1), device=newest.device)
            is_hidden = (places > newest) | (places <= newest - self._window)
            self._last_mask = (
                (start, stop, dtype),
                torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf),
            )
        return self._last_mask[1]


def _fused(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend with torch's kernel. `query` and the result are [sequences, queries, heads, size]."""
    (count, tokens, heads, size) = query.shape
    if tokens == 1:  # Query heads that share a key-value head are attended as one head's tokens.
        query = query.reshape(count, keys.size(1), -1, size)
        found = functional.scaled_dot_product_attention(query, keys, values, mask, scale=options.scale)
        return found.reshape(count, 1, heads, -1)
    found = functional.scaled_dot_product_attention(
        query.transpose(1, 2), keys, values, mask, scale=options.scale, enable_gqa=heads > keys.size(1)
    )
    return found.transpose(1, 2)


def _by_hand(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend with matrix products, since torch's attention can neither cap its logits nor add sinks."""
    shared = query.unflatten(2, (keys.size(1), -1))
    logits = torch.einsum("sqhgd,shkd->shgqk", shared, keys).flatten(1, 2) * (options.scale or query.size(3) ** -0.5)
    weights = _weights(logits, mask, options).to(values.dtype).unflatten(1, (keys.size(1), -1))
    return torch.einsum("shgqk,shkd->sqhgd", weights, values).flatten(2, 3)


def _weights(logits: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Turn logits of [sequences, heads, queries, keys] into shares, in float32 at least."""
    if options.softcap is not None:
        logits = (logits / options.softcap).tanh() * options.softcap
    logits = (logits + mask).to(torch.promote_types(logits.dtype, torch.float32))
    if options.sinks is None:
        return logits.softmax(3)
    return (logits - logits.logsumexp(3, keepdim=True).logaddexp(options.sinks.view(-1, 1, 1).to(logits.dtype))).exp()
