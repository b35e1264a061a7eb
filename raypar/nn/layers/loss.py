"""Cross-entropy on logits that are sharded by vocabulary."""

from __future__ import annotations

import torch
from torch import Tensor

from raypar.errors import UsageError
from raypar.nn.checks import token_ids
from raypar.nn.collectives import host, mappings
from raypar.rank.context import Rank
from raypar.rank.state import current


def vocab_cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """Cross-entropy of `[..., this rank's classes]` logits and `[...]` targets, without gathering the logits.

    The result is the same on every tp rank. `reduction` is "mean", "sum" or "none".
    """
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    losses = token_losses(logits, target, ignore_index, current())
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def token_losses(logits: Tensor, target: Tensor, ignore_index: int, me: Rank) -> Tensor:
    """Return each token's cross-entropy from logits that are sharded over tp. Ignored tokens get 0."""
    if logits.shape[:-1] != target.shape:
        raise UsageError(
            f"Logits of {list(logits.shape)} need targets of {list(logits.shape[:-1])}, not {list(target.shape)}."
        )
    counted = target != ignore_index
    sizes = host.all_sizes(logits.size(-1), me, "tp")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    column = target - sum(sizes[: me.coords.tp])
    nearest = column.clamp(0, logits.size(-1) - 1)
    picked = logits.gather(-1, nearest.unsqueeze(-1)).squeeze(-1).masked_fill(column != nearest, 0)
    losses = losses_over_tp(logits.logsumexp(-1), picked, me).masked_fill(~counted, 0)
    return token_ids.guard_ids(target.masked_fill(~counted, 0), sum(sizes), losses, me)


def losses_over_tp(log_sums: Tensor, picked: Tensor, me: Rank) -> Tensor:
    """Return each token's loss, from two numbers of each tp rank's.

    Those are the log of its share of the softmax's denominator, and the target's logit if it has that, or else 0.
    """
    both = mappings.gather(torch.stack([log_sums, picked]).unsqueeze(0), 0, [1] * me.size("tp"), me.group("tp"))
    return both[:, 0].logsumexp(0) - both[:, 1].sum(0)
