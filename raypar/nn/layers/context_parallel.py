"""Sequences that are shared over cp, and attention across the shares."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds, share_sizes
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.causal_attention import AttentionOptions, causal_attention
from raypar.rank.context import Rank
from raypar.rank.state import current

# Takes a rank's queries, all their keys and values, the numbers of its heads, and the position of its first query.
Attend = Callable[[Tensor, Tensor, Tensor, range, int], Tensor]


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

    def attend(query: Tensor, key: Tensor, value: Tensor, heads: range, start: int) -> Tensor:
        if causal and mask is None:
            return causal_attention(query, key, value, None, start, AttentionOptions(scale), dropout)
        own = mask if mask is None or mask.ndim < 2 or mask.size(-2) == 1 else mask.narrow(-2, start, query.size(2))
        if causal and own is not None:
            earlier = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=own.device).tril(start)
            own = own & earlier if own.dtype == torch.bool else own.where(earlier, -torch.inf)
        key, value = (tensor.repeat_interleave(query.size(1) // tensor.size(1), 1) for tensor in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, own, dropout, scale=scale)

    me = current()
    return attend_across(query, key, value, attend, host.all_sizes(query.size(2), me, "cp"), me)


def own_share(tensor: Tensor, dim: int, me: Rank) -> Tensor:
    start, stop = share_bounds(tensor.size(dim), me.size("cp"))[me.coords.cp]
    return tensor.narrow(dim, start, stop - start)


def gather_shares(tensor: Tensor, dim: int, me: Rank) -> Tensor:
    return mappings.gather(tensor, dim, host.all_sizes(tensor.size(dim), me, "cp"), me.group("cp"), losses_add=True)


def attend_across(query: Tensor, key: Tensor, value: Tensor, attend: Attend, lengths: list[int], me: Rank) -> Tensor:
    """Run Ulysses attention for the rank `me`, whose cp group has shares of these `lengths`.

    All-to-alls trade shares of the tokens for shares of the heads, and another trades them back. With more ranks than
    heads, those that have one head share its queries.
    """
    group = me.group("cp")
    batch, heads, own, _ = query.shape
    tasks = _tasks(heads, key.size(1), len(lengths))
    task = tasks[index := group.rank()]
    senders = [length if rank in task.senders else 0 for rank, length in enumerate(lengths)]
    queries_sent = [len(other.heads) * own * (index in other.senders) for other in tasks]
    queries_received = [len(task.heads) * length for length in senders]

    def exchanged(tensor: Tensor, sent: list[int], count: int, shares: list[int]) -> Tensor:
        """Send rows of heads and tokens, and join the shares of the `count` heads that arrive."""
        received = [count * length for length in shares]
        parts = mappings.all_to_all(tensor.permute(1, 2, 0, 3).flatten(0, 1), sent, received, group).split(received)
        joined = [part.view(count, length, batch, tensor.size(3)) for part, length in zip(parts, shares, strict=True)]
        return torch.cat(joined, 1).permute(2, 0, 1, 3)

    # Each key-value head goes once to each rank that needs it.
    spans = [(other.pairs[0], other.pairs[-1] + 1) for other in tasks]
    both = torch.cat([key, value], 3)
    if sum(stop - start for start, stop in spans) > key.size(1):
        both = torch.cat([both[:, start:stop] for start, stop in spans], 1)
    query = exchanged(query, queries_sent, len(task.heads), senders)
    both = exchanged(both, [(stop - start) * own for start, stop in spans], spans[index][1] - spans[index][0], lengths)
    # In float32 a GPU's fused kernels take no shared heads, and the unfused one holds all scores.
    step = math.gcd(*(task.pairs.count(pair) for pair in task.pairs)) if both.itemsize < 4 else 1
    if len(order := task.pairs[::step]) > both.size(1):
        both = torch.stack([both[:, pair - order[0]] for pair in order], 1)
    key, value = both.split_with_sizes([key.size(3), value.size(3)], 3)
    if batch and query.size(2):
        output = attend(query, key, value, task.heads, sum(lengths[: task.senders.start]))
    else:  # Empty, but the backward pass must still reach both all-to-alls.
        output = query.sum(3, keepdim=True) * value.sum((1, 2), keepdim=True)
    rows = torch.cat([part.flatten(0, 1) for part in output.permute(1, 2, 0, 3).split_with_sizes(senders, 1)])
    back = mappings.all_to_all(rows, queries_received, queries_sent, group)
    return torch.unflatten(back, 0, (heads, own)).permute(2, 0, 1, 3)


class _HeadTask(NamedTuple):
    """One cp rank's part of an attention."""

    heads: range
    pairs: list[int]  # The key-value head of each of those.
    senders: range  # The ranks whose queries it takes.


def _tasks(heads: int, pairs: int, ranks: int) -> list[_HeadTask]:
    if ranks <= heads:
        shares = [(range(*bounds), range(ranks)) for bounds in share_bounds(heads, ranks)]
    else:
        shares = [
            (range(head, head + 1), range(*senders))
            for head, count in enumerate(share_sizes(ranks, heads))
            for senders in share_bounds(ranks, count)
        ]
    return [_HeadTask(own, [head // (heads // pairs) for head in own], senders) for own, senders in shares]
