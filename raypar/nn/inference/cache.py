"""The keys and values of the sequences that are being generated, and attention over them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from raypar.nn.core.attention import Attend, window_mask

SPARE_TOKENS = 64


class KVCache:
    """One sequence's. Each has its own, so nothing is padded, and joining or leaving a batch moves nothing."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, Tensor] = {}  # [2, heads, room, size]

    def extend(self, layer: int, new: Tensor) -> Tensor:
        """Put `[2, heads, tokens, size]` after the first `length` tokens, and return all so far."""
        kept = self._layers.get(layer)
        end = self.length + new.size(2)
        if kept is None or kept.size(2) < end:
            larger = new.new_empty(2, new.size(1), end + max(SPARE_TOKENS, end // 4), new.size(3))
            if kept is not None:
                larger[:, :, : self.length] = kept[:, :, : self.length]
            kept = self._layers[layer] = larger
        kept.narrow(2, self.length, new.size(2)).copy_(new)
        return kept.narrow(2, 0, end)


def packed_attention(caches: Sequence[KVCache], counts: list[int]) -> Attend:
    """For one row of tokens: of each sequence in turn, its whole prompt or its one next token."""

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, _: float, window: int | None
    ) -> Tensor:
        (_one, heads, _tokens, size) = query.shape
        pairs = key.size(1)
        outputs = []
        queries = query.split_with_sizes(counts, 2)
        news = torch.cat((key, value)).split_with_sizes(counts, 2)
        for cache, count, asking, new in zip(caches, counts, queries, news, strict=True):
            seen = cache.extend(layer, new)
            if count == 1:  # Query heads that share a key-value head are attended as one head's tokens.
                keys, values = (seen[:, :, -window:] if window else seen).chunk(2)
                found = functional.scaled_dot_product_attention(
                    asking.reshape(1, pairs, -1, size), keys, values, scale=scale
                )
                outputs.append(found.reshape(1, 1, heads, size))
            else:
                mask = window_mask(count, window, query.device)
                (keys, values) = seen.chunk(2)
                found = functional.scaled_dot_product_attention(
                    asking, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
                outputs.append(found.transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    return attend
