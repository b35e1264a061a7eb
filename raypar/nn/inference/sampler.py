"""Choosing the next tokens of a whole batch, and scoring them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.nn.collectives import host

LOWEST_TEMPERATURE = 1e-30  # Any lower one may round to 0.


@dataclass(frozen=True)
class SamplingParams:
    """A request's options for choosing tokens. `Engine.add` describes them."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        if not 0 <= self.top_p <= 1:
            raise UsageError(f"top_p must be from 0 to 1, not {self.top_p!r}.")
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top_k must be at least 1, not {self.top_k!r}.")
        if not math.isfinite(self.presence_penalty + self.frequency_penalty + sum(self.logit_bias.values())):
            raise UsageError("The penalties and the values of logit_bias must be finite. -100 bans a token.")

    def offsets(self, counts: Counter[int]) -> dict[int, float]:
        """What to add to the logits, if the answer so far has these `counts` of tokens."""
        found = dict(self.logit_bias)
        for token, count in counts.items() if self.presence_penalty or self.frequency_penalty else ():
            found[token] = found.get(token, 0.0) - self.presence_penalty - self.frequency_penalty * count
        return found


class LogitsRow(NamedTuple):
    """What one row of logits is for."""

    sampling: SamplingParams
    position: int  # Of the token that it predicts.
    known: int | None = None  # That token, if it is the prompt's and is only to be scored.
    offsets: Mapping[int, float] = {}
    allowed: Tensor | None = None  # On the host: one bool for each token.


def choose(logits: Tensor, rows: Sequence[LogitsRow], top: int) -> Tensor:
    """Choose a token for each row of logits.

    For each row, in float64: its token, that one's log-probability, the `top` likeliest tokens, and theirs. The
    log-probabilities are the model's own, whatever the sampling. Nothing here waits for the device.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = _adjusted(logits, rows)
    drawn = [at for at, row in enumerate(rows) if row.known is None and row.sampling.temperature]
    if len(drawn) == len(rows):
        tokens = _draw(scores, rows)
    else:
        tokens = scores.max(1).indices
        if drawn:
            places = _upload(drawn, logits)
            tokens.index_copy_(0, places, _draw(scores.index_select(0, places), [rows[at] for at in drawn]))
    if any(row.known is not None for row in rows):
        known = _upload([-1 if row.known is None else row.known for row in rows], logits)
        tokens = tokens.where(known < 0, known)
    logprobs = logits.log_softmax(1)
    columns = [tokens[:, None], logprobs.gather(1, tokens[:, None]), *(logprobs.topk(top)[::-1] if top else ())]
    return torch.cat([column.double() for column in columns], 1)


def _adjusted(logits: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Add the penalties and biases, and ban the tokens that a grammar does not allow."""
    width = logits.size(1)
    if offsets := {at * width + token: by for at, row in enumerate(rows) for token, by in row.offsets.items()}:
        amounts = _upload(list(offsets.values()), logits, logits.dtype)
        logits = logits.flatten().index_add(0, _upload(list(offsets), logits), amounts).view_as(logits)
    if masks := {at: row.allowed.numpy()[:width] for at, row in enumerate(rows) if row.allowed is not None}:
        banned = np.zeros(logits.shape, bool)
        for at, allowed in masks.items():
            banned[at] = np.pad(~allowed, (0, width - len(allowed)), constant_values=True)
        logits = logits.masked_fill(host.upload(torch.from_numpy(banned), logits.device), -math.inf)
    return logits


def _draw(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Sample one token for each row, by Gumbel-max: first among blocks of the vocabulary, and then within the chosen
    block.

    Rounding changes such a draw only if the best two are all but tied, whereas it moves every boundary of a cumulative
    sum. With two levels, a row needs noise for about twice the square root of the vocabulary's size.
    """
    temperatures = _upload([[max(row.sampling.temperature, LOWEST_TEMPERATURE)] for row in rows], scores, scores.dtype)
    scores = _truncated((scores - scores.amax(1, keepdim=True)).div_(temperatures), rows)
    size = 1 << scores.size(1).bit_length() // 2
    blocks = functional.pad(scores, (0, -scores.size(1) % size), value=-math.inf).view(len(rows), -1, size)
    noise = host.upload(_gumbel(rows, blocks.size(1) + size), scores.device)
    block = (blocks.logsumexp(2) + noise[:, size:]).argmax(1)
    within = blocks.gather(1, block.view(-1, 1, 1).expand(-1, 1, size))[:, 0]
    return block * size + (within + noise[:, :size]).argmax(1)


def _truncated(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Keeps the `top_k` best of each row, and of those the fewest that have a share of `top_p`. Ties stay."""
    width = scores.size(1)
    limits = {
        at: (min(row.sampling.top_k or width, width), row.sampling.top_p)
        for at, row in enumerate(rows)
        if row.sampling.top_k or row.sampling.top_p < 1
    }
    if not limits:
        return scores
    places = _upload(list(limits), scores)
    counts = _upload([[count] for count, _ in limits.values()], scores)
    shares = _upload([[share] for _, share in limits.values()], scores, torch.float64)
    own = scores.index_select(0, places)
    ranked = own.topk(max(count for count, _ in limits.values())).values
    totals = ranked.exp().cumsum(1, dtype=torch.float64)
    last = torch.searchsorted(totals, shares * totals.gather(1, counts - 1)).minimum(counts - 1)
    return scores.index_copy_(0, places, own.masked_fill_(own < ranked.gather(1, last), -math.inf))


def _gumbel(rows: Sequence[LogitsRow], count: int) -> Tensor:
    """Return each row's noise.

    It depends only on the row's seed and position: not on the batch or the device, nor on whether this is a retry.
    """
    uniform = [np.random.default_rng(digest(f"{row.sampling.seed} {row.position}")).random(count) for row in rows]
    return torch.from_numpy(-np.log(-np.log(np.maximum(uniform, np.finfo(float).tiny))))


def _upload(values: object, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return host.upload(torch.tensor(values, dtype=dtype, device="cpu"), like.device)
