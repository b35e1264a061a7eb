"""Choosing the next tokens of a whole batch, and scoring them."""

from __future__ import annotations

import functools
import math
from array import array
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
# SplitMix64's constants, as signed numbers.
_STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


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
    repetition_penalty: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if not 0 <= share <= 1:
                raise UsageError(f"{name} must be from 0 to 1, not {share!r}.")
        if self.top_k is not None and (self.top_k < 1 or self.top_k % 1):
            raise UsageError(f"top_k must be a whole number of at least 1, not {self.top_k!r}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise UsageError(f"repetition_penalty must be above 0, where 1 is none, not {self.repetition_penalty!r}.")
        if not math.isfinite(self.presence_penalty + self.frequency_penalty + sum(self.logit_bias.values())):
            raise UsageError("The penalties and the values of logit_bias must be finite. -100 bans a token.")

    @functools.cached_property
    def stream(self) -> int:
        """Where this seed's random numbers begin."""
        return digest(str(self.seed)) >> 1

    @functools.cached_property
    def biases(self) -> tuple[array[int], array[float]]:
        """The tokens of `logit_bias`, and its values."""
        return array("q", self.logit_bias), array("d", self.logit_bias.values())


class LogitsRow(NamedTuple):
    """What one row of logits is for."""

    sampling: SamplingParams
    position: int  # Of the token that it predicts.
    known: int | None = None  # That token, if it is the prompt's and is only to be scored.
    tokens: array[int] = array("q")  # At least those before it.
    prompt_length: int = 0
    allowed: bytes | None = None  # A bit for each token that it may be, from the lowest of each byte.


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
    """Apply the penalties and biases, and ban the tokens that a grammar does not allow."""
    repeating = {at: row for at, row in enumerate(rows) if row.sampling.repetition_penalty != 1}
    counting = {
        at: row for at, row in enumerate(rows) if row.sampling.presence_penalty or row.sampling.frequency_penalty
    }
    biased = {at: row.sampling.biases for at, row in enumerate(rows) if row.sampling.logit_bias}
    masks = {at: row.allowed for at, row in enumerate(rows) if row.allowed is not None}
    if not (repeating or counting or biased or masks):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    flat = scores.view(-1)
    if repeating:
        places, owners = _places({at: row.tokens[: row.position] for at, row in repeating.items()}, scores)
        penalties = _upload([row.sampling.repetition_penalty for row in repeating.values()], scores, scores.dtype)[
            owners
        ]
        seen = flat[places]  # A token that has come twice is written twice, with the same value.
        flat.index_copy_(0, places, torch.where(seen < 0, seen * penalties, seen / penalties))
    if counting:
        places, owners = _places(
            {at: row.tokens[row.prompt_length : row.position] for at, row in counting.items()}, scores
        )
        pairs = [(row.sampling.presence_penalty, row.sampling.frequency_penalty) for row in counting.values()]
        presence, frequency = _upload(pairs, scores, scores.dtype)[owners].unbind(1)
        flat.index_copy_(0, places, flat[places] - presence).index_add_(0, places, -frequency)
    if biased:
        places, _ = _places({at: tokens for at, (tokens, _) in biased.items()}, scores)
        amounts = host.upload(_joined([values for _, values in biased.values()], np.float64), scores.device)
        flat.index_add_(0, places, amounts.to(scores.dtype))
    if masks:
        size = -(-scores.size(1) // 8)
        bits = host.upload(
            _joined([mask[:size].ljust(size, b"\0") for mask in masks.values()], np.uint8), scores.device
        )
        banned = (bits.view(-1, size, 1) & _upload([1 << at for at in range(8)], scores, torch.uint8)) == 0
        places = _upload(list(masks), scores)
        own = scores.index_select(0, places).masked_fill_(banned.flatten(1)[:, : scores.size(1)], -math.inf)
        scores.index_copy_(0, places, own)
    return scores


def _places(tokens: Mapping[int, array[int]], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return where some rows' tokens are among all the scores, and for each which of those rows is its own."""
    ids = host.upload(_joined(list(tokens.values()), np.int64), scores.device)
    rows, counts = _upload([list(tokens), list(map(len, tokens.values()))], scores)
    owners = torch.repeat_interleave(counts, output_size=len(ids))
    return rows[owners] * scores.size(1) + ids, owners


def _joined(buffers: Sequence[bytes | array[int] | array[float]], dtype: type) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(buffers), dtype))


def _draw(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Sample one token for each row, by Gumbel-max: first among blocks of the vocabulary, and then within the chosen
    block.

    Rounding changes such a draw only if the best two are all but tied, whereas it moves every boundary of a cumulative
    sum. With two levels, a row needs noise for about twice the square root of the vocabulary's size.
    """
    temperatures = _upload([row.sampling.temperature for row in rows], scores, scores.dtype)
    temperatures = temperatures.clamp(min=LOWEST_TEMPERATURE)[:, None]
    scores = _truncated((scores - scores.amax(1, keepdim=True)).div_(temperatures), rows)
    if any(row.sampling.min_p for row in rows):
        least = _upload([row.sampling.min_p for row in rows], scores, scores.dtype).log()[:, None]
        scores.masked_fill_(scores < least, -math.inf)
    size = 1 << scores.size(1).bit_length() // 2
    blocks = functional.pad(scores, (0, -scores.size(1) % size), value=-math.inf).view(len(rows), -1, size)
    noise = _gumbel(rows, blocks.size(1) + size, scores)
    block = (blocks.logsumexp(2) + noise[:, size:]).argmax(1)
    within = blocks.gather(1, block.view(-1, 1, 1).expand(-1, 1, size))[:, 0]
    return block * size + (within + noise[:, :size]).argmax(1)


def _truncated(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Keeps the `top_k` best of each row, and of those the fewest that have a share of `top_p`. Ties stay."""
    width = scores.size(1)
    limits = {
        at: (int(min(row.sampling.top_k or width, width)), row.sampling.top_p)
        for at, row in enumerate(rows)
        if row.sampling.top_k or row.sampling.top_p < 1
    }
    if not limits:
        return scores
    places = _upload(list(limits), scores)
    counts = _upload([count for count, _ in limits.values()], scores)[:, None]
    shares = _upload([share for _, share in limits.values()], scores, torch.float64)[:, None]
    own = scores.index_select(0, places)
    ranked = own.topk(max(count for count, _ in limits.values())).values
    totals = ranked.exp().cumsum(1, dtype=torch.float64)
    last = torch.searchsorted(totals, shares * totals.gather(1, counts - 1)).minimum(counts - 1)
    return scores.index_copy_(0, places, own.masked_fill_(own < ranked.gather(1, last), -math.inf))


def _gumbel(rows: Sequence[LogitsRow], count: int, like: Tensor) -> Tensor:
    """Return each row's noise, which is hashed on the device.

    It depends only on the row's seed and position: not on the batch or the device, nor on whether this is a retry.
    """
    streams, positions = _upload([[row.sampling.stream for row in rows], [row.position for row in rows]], like)
    starts = _scrambled(streams + positions * _STRIDE)
    bits = _scrambled(starts[:, None] + torch.arange(count, device=like.device) * _STRIDE)
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def _scrambled(numbers: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        numbers = (numbers ^ _shifted(numbers, shift)) * factor
    return numbers ^ _shifted(numbers, 31)


def _shifted(numbers: Tensor, bits: int) -> Tensor:
    """Shift to the right, as if the numbers had no sign."""
    return (numbers >> bits) & ((1 << 64 - bits) - 1)


def _upload(values: object, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return host.upload(torch.tensor(values, dtype=dtype, device="cpu"), like.device)
