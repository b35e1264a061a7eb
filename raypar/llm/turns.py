"""What passes between the running batch and the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from raypar.nn import Answer
    from raypar.nn.inference.adapter_mix import Adapter


MOST_DECODED = 1024


class ModelFacts(NamedTuple):
    """What the caller needs to know of the model."""

    name: str
    vocabulary: int
    capacity: int  # The most tokens that a sequence can have, for the model and for the cache.
    end_tokens: set[int]
    generation_config: dict[str, Any]
    takes_images: bool
    decoder_start: list[int]  # What an encoder-decoder's answer goes on from. Empty for any other model.

    def room_after(self, prompt: int) -> int:
        """Return the most tokens that an answer can have. A decoder with no limit of its own gets one."""
        return (
            min(self.capacity - len(self.decoder_start), MOST_DECODED) if self.decoder_start else self.capacity - prompt
        )


class Turn(NamedTuple):
    """One dp replica's next steps."""

    driver: str  # Which copy of the `LLM` it comes from. The ranks hold the requests of one at a time.
    number: int  # The ranks begin anew at 0, and all requests must then join.
    replicas: int  # The dp that it was made for.
    seconds: float  # It ends with the first step that ends after these.
    keys: list[int]  # Of all requests that are to go on.
    joining: dict[int, dict[str, Any]]  # The arguments for `Engine.add`, with the key of any adapter.
    allowed: dict[int, bytes | None]  # A bit for each token that may come next, or None for any one token.
    adapters: dict[str, Adapter | None]  # By key, all that the ranks are to hold; None for one that they have.


class TurnResult(NamedTuple):
    """What a replica has made in a turn."""

    answers: dict[int, Answer]
    refused: dict[int, str]  # Why, for each request that could not join.
    weights: int | None  # A checksum of the weights, if it has run any request.
    version: Any  # The value of the attribute that names those, if there is one.


DISPLACED = (
    "displaced"  # In the place of a result: another driver has had a turn since, so all requests must join again.
)
