"""What the engine knows of each sequence."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypar.nn.inference.adapter_mix import Adapter
from raypar.nn.inference.sampler import SamplingParams


@dataclass(eq=False)
class Request:
    """One sequence that is being generated."""

    number: int
    tokens: array[int]  # The prompt, and then the answer so far.
    max_total_tokens: int
    reported: int  # The first so many need no more log-probabilities.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stops: Collection[int] = ()
    top: int = 0
    prompt_length: int = 0
    adapter: Adapter | None = None
    inputs: dict[str, Any] | None = None  # Such as images. With any, even none, the prompt is read in one piece.
    shift: int = 0  # Is added to the positions of the tokens after such a prompt.

    guesses: list[int] = field(default_factory=list)  # At its next tokens, which this step checks.
    hits: int = 0  # How many guesses have been right, and how many wrong.
    misses: int = 0

    read: int = 0  # The first so many tokens are in the cache, or will be after this step.
    is_long: bool = False  # Whether they were read with the rotary embedding for long sequences.
    keys: list[bytes] = field(default_factory=list)  # Of its full pages.
    # While it runs, each group of layers has a page for every few tokens. The first `freed` have left that group's window.
    pages: list[array[int]] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)

    @property
    def with_guesses(self) -> array[int]:
        return self.tokens + array("q", self.guesses) if self.guesses else self.tokens


class Segment(NamedTuple):
    """Consecutive tokens of one request, which may end in its guesses."""

    request: Request
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def has_inputs(self) -> bool:
        """Whether it begins with a prompt that has other inputs than tokens."""
        return self.request.inputs is not None and not self.start

    @property
    def predicting(self) -> range:
        """The positions in this segment whose logits are needed."""
        request, start, stop = self
        return range(max(start, request.reported - 1), min(stop, request.max_total_tokens - 1))
