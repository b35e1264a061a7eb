"""Refusing token ids that are outside the vocabulary, without making the host wait for a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raypar.rank.context import Rank


def outside(numbers: Tensor, count: int) -> Tensor:
    """Which of them are not from 0 to `count - 1`."""
    return (numbers < 0) | (numbers >= count)


def require_ids(ids: Tensor, count: int) -> None:
    """Raise if an id is outside the vocabulary. This reads `ids`.

    No rank holds such an id, so unchecked it would pass as zeros.
    """
    wrong = outside(ids, count)
    if wrong.any():
        raise IndexError(f"Token id {int(ids[wrong][0])} is outside the vocabulary of {count}.")


def guard_ids(ids: Tensor, count: int, results: Tensor, me: Rank) -> Tensor:
    """`require_ids`, but a GPU's are read only at the next optimizer step, or when the call ends.

    Until then, the wrong ids' `results` are NaN.
    """
    if not me.process.runs_ahead:
        require_ids(ids, count)
        return results
    if ids.numel() and not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing():
        checks = me.process.deferred_checks
        earlier = checks.get(count)
        extremes = torch.stack(ids.aminmax()).long()
        if isinstance(earlier, _Ids):
            extremes = torch.stack(torch.cat([earlier.values, extremes]).aminmax())
        checks[count] = _Ids(extremes, count)
    wrong = outside(ids, count)
    return results.masked_fill(wrong.view(*ids.shape, *[1] * (results.ndim - ids.ndim)), torch.nan)


@dataclass
class _Ids:
    """A check of token ids that waits for the GPU."""

    values: Tensor  # The least and the greatest since the last check.
    count: int

    def run(self, on_host: Tensor) -> None:
        require_ids(on_host, self.count)
