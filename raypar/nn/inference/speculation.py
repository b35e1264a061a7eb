"""Guessing a request's next tokens, so that one step can make several.

The step reads the guesses too, and draws a token after each. Those count for as long as the guesses before them were
right. A draw depends only on its seed and position, so the tokens are the same with and without guesses.

Whether to guess follows from the tokens alone, and never from a clock, so a replica's ranks and a replay decide alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.nn.inference.model_runner import ModelRunner
from raypar.nn.inference.requests import Request, Segment
from raypar.nn.inference.rotary import context_of
from raypar.nn.shards.info import rank_of

MOST_GUESSES = 8
FREE_TOKENS = {"cpu": 16, "cuda": 128}  # Reading the weights takes as long as computing with so many tokens.
LEAST_CHANCE = 0.4  # Even alone, a request pays for checking a guess.
MATCHES = (16, 8, 5, 3)  # The lengths of the endings that are looked for in a request's earlier text.
MOST_SEARCHED = 1 << 14  # Of its latest tokens.


def least_chance(running: int, device: str) -> float:
    """How likely a guess must be to pay, beside so many requests."""
    return max(LEAST_CHANCE, running / (running + FREE_TOKENS[device]) * 1.25)


def guess_from_text(request: Request, least: float) -> list[int]:
    """Find the request's last tokens earlier in its own text, and return what came after them there."""
    # A longer match is likelier to go on, and so is one of a request whose guesses have been right.
    doubt = 4 * (request.misses + 2) / (request.hits / 2 + 2)
    tokens = request.tokens[-MOST_SEARCHED:]
    text, size = tokens.tobytes(), tokens.itemsize
    for length in MATCHES:
        if length / (length + doubt) < least:
            break
        if (at := text.rfind(text[-length * size :], 0, -size)) >= 0 and not at % size:
            following = tokens[at // size + length :]
            count = _worth_checking((more / (more + doubt) for more in range(length, length + MOST_GUESSES)), least)
            return [following[ahead % len(following)] for ahead in range(count)]
    return []


class DraftProposer:
    """A small model that guesses. It reads all that the large one does, into the same pages, and draws with its seeds."""

    def __init__(self, draft: Any, model: Any) -> None:
        self.runner = ModelRunner(draft, is_draft=True)
        small, large = draft.config.get_text_config(), model.config.get_text_config()
        if self.runner.needs is None or self.runner.me.layout != rank_of(model).layout:
            raise UsageError("A draft model needs the model's layout, and attention that the engine's cache can serve.")
        if (context := context_of(small)) < context_of(large):
            raise UsageError(
                f"The draft model's context of {context:,} tokens is shorter than the model's. Use another."
            )
        self._vocabulary = large.vocab_size
        depth, width = small.num_hidden_layers / large.num_hidden_layers, small.hidden_size / large.hidden_size
        self._cost = depth * min(width, 1)  # Of its pass. A small model does not reach the bandwidth of a large one.

    def count_for(self, request: Request, least: float) -> int:
        """Say how many guesses would pay."""
        chance = (request.hits + 8) / (request.hits + request.misses + 9)
        return _worth_checking([chance] * MOST_GUESSES, max(least, min(self._cost + least / 2, 0.75)))

    def fill(
        self,
        segments: Sequence[Segment],
        read: Callable[[list[Segment]], Tensor | None],
        draw: Callable[[Tensor | None, list[Segment]], list[int]],
    ) -> None:
        """Read a step's segments, and put guesses in the places that they have for them."""
        reading = [Segment(request, start, min(stop, len(request.tokens))) for request, start, stop in segments]
        for ahead in range(MOST_GUESSES + 1):
            if not reading:
                return
            logits = read(reading)
            if not any(len(segment.request.guesses) > ahead for segment in reading):
                return
            if logits is not None:  # Models of one family may pad their vocabularies differently.
                logits = functional.pad(logits, (0, self._vocabulary - logits.size(1)), value=-math.inf)
            askers = (segment.request for segment in reading for _ in segment.predicting)
            for request, token in zip(askers, draw(logits, reading), strict=True):
                if len(request.guesses) > ahead:
                    request.guesses[ahead] = token
            reading = [Segment(request, stop, stop + 1) for request, _, stop in reading if len(request.guesses) > ahead]


def _worth_checking(chances: Iterable[float], least: float) -> int:
    """Count the guesses that are likely enough, if each has its chance once those before it are right."""
    count, together = 0, 1.0
    for chance in chances:
        together *= chance
        count += together >= least
    return count
