"""Counting the two kinds of write to a parameter that leave its version as it is."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypar import patches
from raypar.patches import torch_internals


class WriteCounts(NamedTuple):
    """How often each kind of unversioned write may have happened."""

    optimizer_steps: int  # Steps that have begun. Their fused kernels write without telling torch.
    data_reads: int  # Of any parameter's `.data`.


def counts() -> WriteCounts:
    """Return the counts. They start at the first call of this function."""
    return WriteCounts(*_watch())


@functools.cache
def _watch() -> list[int]:
    totals = [0, 0]
    data: Any = Tensor.data

    def note_step(*_: object) -> None:
        totals[0] += 1

    def read(parameter: Tensor) -> Any:
        totals[1] += 1
        return data.__get__(parameter)

    register_optimizer_step_pre_hook(torch_internals.disable_dynamo(note_step))
    patches.wrap("torch.nn.parameter:Parameter.data", lambda original: property(read, data.__set__))
    return totals
