"""Sequences that are shared over cp, and attention across the shares."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.nn.collectives import host, mappings
from raypar.rank.context import Rank
from raypar.rank.state import current


def split_sequence(tensor: Tensor, dim: int = 1) -> Tensor:
    """Return this cp rank's contiguous share of a sequence. Shares differ by at most one token; none is padded."""
    return own_share(tensor, dim, current())


def gather_sequence(tensor: Tensor, dim: int = 1) -> Tensor:
    """Return the whole sequence on every cp rank. In the backward pass, those ranks' losses add up."""
    return gather_shares(tensor, dim, current())


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention over a sequence that is shared over cp.

    The tensors are `[batch, heads, this rank's tokens, size]`, and so is the result. `key` and `value` may have fewer
    heads. `mask` is torch's, over the whole sequence and equal for all heads.
    """
    return attend_across(query, key, value, causal, mask, scale, dropout, current())


def own_share(tensor: Tensor, dim: int, me: Rank) -> Tensor:
    start, stop = share_bounds(tensor.size(dim), me.size("cp"))[me.coords.cp]
    return tensor.narrow(dim, start, stop - start)


def gather_shares(tensor: Tensor, dim: int, me: Rank) -> Tensor:
    return mappings.gather(tensor, dim, host.all_sizes(tensor.size(dim), me, "cp"), me.group("cp"), losses_add=True)


def attend_across(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    me: Rank,
) -> Tensor:
    """Run Ulysses attention for the rank `me`.

    One all-to-all trades shares of the tokens for shares of the heads, and a second trades them back.
    """
    if (
        query.ndim != 4
        or query.size(1) % key.size(1)
        or query.size(2) != key.size(2)
        or key.shape[:3] != value.shape[:3]
    ):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        raise UsageError(f"Expected [batch, heads, tokens, size] with equal tokens and whole groups, not {shapes}.")
    if mask is not None and mask.ndim > 2 and mask.size(-3) != 1:
        raise UsageError(
            f"The mask must be the same for all heads, as [batch, 1, tokens, tokens], not {list(mask.shape)}."
        )
    group = me.group("cp")
    index = me.coords.cp
    (batch, heads, own, size) = query.shape
    lengths = host.all_sizes(own, me, "cp")
    counts = [stop - start for start, stop in share_bounds(heads, len(lengths))]
    sent, received = [count * own for count in counts], [counts[index] * length for length in lengths]

    key, value = (tensor.repeat_interleave(heads // tensor.size(1), 1) for tensor in (key, value))
    rows = torch.cat([query, key, value], -1).permute(1, 2, 0, 3).flatten(0, 1)  # [heads·own, batch, sizes]
    parts = mappings.all_to_all(rows, sent, received, group).split(received)
    whole = torch.cat([part.unflatten(0, (counts[index], n)) for part, n in zip(parts, lengths, strict=True)], 1)
    query, key, value = whole.permute(2, 0, 1, 3).split([size, size, value.size(-1)], -1)
    if causal and mask is not None:
        earlier = torch.ones(sum(lengths), sum(lengths), dtype=torch.bool, device=mask.device).tril()
        mask = mask & earlier if mask.dtype == torch.bool else mask.where(earlier, -torch.inf)
        causal = False
    if counts[index] and batch and sum(lengths):
        value = functional.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale)
    rows = torch.cat([part.flatten(0, 1) for part in value.permute(1, 2, 0, 3).split(lengths, 1)])
    return torch.unflatten(mappings.all_to_all(rows, received, sent, group), 0, (heads, own)).permute(2, 0, 1, 3)
