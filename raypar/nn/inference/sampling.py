"""Choosing the next token."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raypar.comm.records import digest
from raypar.errors import UsageError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        if not 0 <= self.top_p <= 1:
            raise UsageError(f"top_p must be from 0 to 1, not {self.top_p!r}.")
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top_k must be at least 1, not {self.top_k!r}.")

    def choose(self, logits: Tensor, position: int) -> Tensor:
        """The draw depends only on the seed and the position: not on the batch, nor on whether this step is a retry."""
        if self.temperature == 0:
            return logits.argmax()
        chances = ((logits.double() - logits.max()) / self.temperature).softmax(0)
        if self.top_k is not None and self.top_k < len(chances):
            chances = chances.where(chances >= chances.topk(self.top_k).values[-1], 0)
        if self.top_p < 1:
            ranked = chances.sort(descending=True).values
            needed = torch.searchsorted(ranked.cumsum(0), self.top_p * ranked.sum()).clamp(max=len(ranked) - 1)
            chances = chances.where(chances >= ranked.take(needed), 0)
        totals = chances.cumsum(0)
        draw = (digest(f"{self.seed} {position}") >> 11) / 2**53
        return torch.searchsorted(totals, totals[-1] * draw, right=True).clamp(max=len(totals) - 1)
