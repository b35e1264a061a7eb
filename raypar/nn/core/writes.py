"""Counting the two kinds of write to a parameter that leave its version as it is."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Counts(NamedTuple):
    optimizer_steps: int  # That have begun. Fused kernels tell torch nothing.
    data_reads: int  # Of any parameter's `.data`.


def counts() -> Counts:
    """Since the first call of this."""
    return Counts(*_watch())


@functools.cache
def _watch() -> list[int]:
    totals = [0, 0]
    data: Any = Tensor.data

    def note_step(*_: object) -> None:
        totals[0] += 1

    def read(parameter: Tensor) -> Any:
        totals[1] += 1
        return data.__get__(parameter)

    register_optimizer_step_pre_hook(torch._disable_dynamo(note_step))
    nn.Parameter.data = property(read, data.__set__)  # type: ignore[assignment]
    return totals
