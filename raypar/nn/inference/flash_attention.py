"""Attention that reads the cache's pages in place on a GPU, with the FlashAttention that torch ships.

One call serves all of a step's prompts and single tokens, with no mask and no padding. It takes 16-bit types, a GPU from
Ampere on and torch 2.12. None of that is assumed: `is_available` tries it against the gathering path.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import varlen

from raypar.nn.collectives import host
from raypar.nn.inference.attention_kernels import PaddedBatch
from raypar.nn.inference.pages import FLASH_PAGE_TOKENS
from raypar.nn.layers.causal_attention import AttentionOptions


class FlashBatch:
    """Sequences whose last tokens attend to their pages."""

    def __init__(
        self, block_table: NDArray[np.int64], queries: NDArray[np.int64], keys: NDArray[np.int64], device: torch.device
    ) -> None:
        """Each sequence has a row of pages in `block_table`, and so many `queries` and `keys`."""
        self._longest = int(queries.max()), int(keys.max())
        parts = [np.r_[0, queries.cumsum()], np.r_[0, keys.cumsum()], keys, block_table.ravel()]
        joined = host.upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), device)
        self._query_starts, self._key_starts, self._keys, pages = joined.split_with_sizes(list(map(len, parts)))
        self._block_table = pages.view(block_table.shape)

    def attend(self, query: Tensor, kept: Tensor, options: AttentionOptions) -> Tensor:
        """From [tokens, heads, size] to the same."""
        key, value = kept.unflatten(0, (-1, FLASH_PAGE_TOKENS)).chunk(2, 3)
        output, log_sum_exp = varlen.varlen_attn(
            query.to(kept.dtype).contiguous(),
            key,
            value,
            self._query_starts,
            self._key_starts,
            *self._longest,
            return_aux=varlen.AuxRequest(lse=True),
            scale=options.scale,
            window_size=(options.window - 1 if options.window else -1, 0),
            enable_gqa=True,
            seqused_k=self._keys,
            block_table=self._block_table,
        )
        if options.sinks is None:
            return output
        return (output * (log_sum_exp.T - options.sinks).sigmoid()[:, :, None]).to(output.dtype)  # The keys' share.


def is_available(query: Tensor, new: Tensor, options: AttentionOptions) -> bool:
    """Whether a layer with such tokens can use it. `new` has their keys, and then their values."""
    is_plain = options.softcap is None and new.size(2) == 2 * query.size(2) and query.dtype == new.dtype
    if not (is_plain and query.is_cuda and query.itemsize == 2):
        return False
    sizes = query.size(1), new.size(1), query.size(2)
    return _passes_trial(query.device, query.dtype, sizes, bool(options.window), options.sinks is not None)


@functools.cache
def _passes_trial(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int], has_window: bool, has_sinks: bool
) -> bool:
    """Attend both ways over scattered pages, with single tokens and with chunks, which take different kernels."""
    heads, kv_heads, size = sizes
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    table, keys = np.array([[3, 0, 2], [1, 0, 0]]), np.array([600, 9])
    kept = drawn(4 * FLASH_PAGE_TOKENS, kv_heads, 2 * size)
    options = AttentionOptions(size**-0.4, 5 if has_window else None, None, drawn(heads) + 3 if has_sinks else None)
    places = np.minimum(np.arange(keys.max()), keys[:, None] - 1)
    slots = np.take_along_axis(table, places // FLASH_PAGE_TOKENS, 1) * FLASH_PAGE_TOKENS + places % FLASH_PAGE_TOKENS
    for count in (1, 3):
        query, newest = drawn(2 * count, heads, size), keys[:, None] + np.arange(-count, 0)
        gathering = PaddedBatch(torch.tensor(slots, device=device), torch.tensor(newest, device=device), options.window)
        expected = gathering.attend(query, kept, options).float()
        try:
            found = FlashBatch(table, np.array([count, count]), keys, device).attend(query, kept, options)
        except (RuntimeError, TypeError):  # This GPU, or this version of torch, does not have it.
            return False
        if not ((found - expected).norm(dim=2) <= 0.1 * expected.norm(dim=2)).all():
            return False
    return True
