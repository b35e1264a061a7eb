"""What passes between the running batch and the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from raypar.nn import Answer
    from raypar.nn.inference.adapter_mix import Adapter


class ModelFacts(NamedTuple):
    """What the caller needs to know of the model."""

    name: str
    vocabulary: int
    capacity: int  # The most tokens that a sequence can have, for the model and for the cache.
    end_tokens: set[int]
    generation_config: dict[str, Any]


class Turn(NamedTuple):
    """One dp replica's next steps."""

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
