"""The OpenAI application's model, on every rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from raypar.errors import CheckpointError
from raypar.nn.shards.info import info_of
from raypar.rank.marks import readonly, split, stateful
from raypar.rank.state import current

if TYPE_CHECKING:
    from raypar.nn import Answer

FIRST_VERSION = "base"
WORKER = "worker"  # The name that a replica's `ModelWorker` is published under.


class StepRequest(NamedTuple):
    """One dp replica's next step."""

    number: int  # The ranks begin anew at 0, and all requests must then join.
    replicas: int  # The dp that it was made for.
    keys: list[int]  # Of all requests that are to go on.
    joining: dict[int, dict[str, Any]]  # The arguments for `Engine.add`.
    allowed: dict[int, bytes]  # A bit for each token that may come next.


class StepResult(NamedTuple):
    """The new tokens of each request, and the version of the weights that made them."""

    answers: dict[int, Answer]
    version: str


@dataclass
class WeightsVersion:
    """The version of the weights that a worker has."""

    name: str = FIRST_VERSION
    number: int = 0  # Of its release.


@stateful()
class ModelWorker:
    """Loads the model, and steps its engine.

    Its requests are no state: the Serve replica has all their tokens, and sends them again after any failure.
    """

    def __init__(self, name: str, dtype: str, revision: str | None, generates: bool, cache_bytes: int | None) -> None:
        import transformers

        from raypar import nn

        if dtype == "auto" and current().device.type == "cpu":
            dtype = "float32"  # Most CPUs are slow with half precision.
        kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForSequenceClassification
        self.model = nn.from_pretrained(name, kind=kind, dtype=None if dtype == "auto" else dtype, revision=revision)
        if random := info_of(self.model).random_weights:
            raise CheckpointError(
                f"{name} has no weights for {random[0]}, so its answers would be random. Train it first."
            )
        self.source = name, revision
        self.version = WeightsVersion()
        self.runner: Any = nn.Engine(self.model, cache_bytes) if generates else nn.pipeline(self.model)
        self._requests: dict[int, int] = {}  # The engine's ids, by key.
        self._next_turn = 0

    @readonly
    def limits(self) -> tuple[set[int], int]:
        """The end-of-text tokens, and the most tokens that a sequence can have."""
        return self.runner._end_tokens, min(self.runner._context, self.runner._capacity)

    @readonly
    @split(join="list")
    def step(self, turns: list[StepRequest]) -> StepResult | None:
        """Let requests join and leave, and run one step.

        Returns None if this object has been rebuilt and lost its requests.
        """
        import numpy as np
        import torch

        if not turns or turns[0].replicas != current().layout.dp:  # The world has shrunk or grown.
            return None
        ((number, _, keys, joining, allowed),) = turns
        if number not in (0, self._next_turn):
            return None
        self._next_turn = number + 1
        for key in self._requests.keys() - (set(keys) - joining.keys()):
            self.runner.cancel(self._requests.pop(key))
        for key, arguments in joining.items():
            self._requests[key] = self.runner.add(**arguments)
        masks = {
            self._requests[key]: torch.from_numpy(
                np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
            ).bool()
            for key, bits in allowed.items()
        }
        new = self.runner.step(masks)
        return StepResult(
            {key: new[request] for key, request in self._requests.items() if request in new}, self.version.name
        )

    @readonly
    @split(empty="skip")
    def classify(self, ids: list[list[int]]) -> list[list[float]] | None:
        """Return each text's probabilities by label."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        config = self.model.config
        rows = [torch.tensor(tokens) for tokens in ids]
        batches = [
            {
                "input_ids": pad_sequence(group, True, config.pad_token_id or 0),
                "attention_mask": pad_sequence([torch.ones_like(row) for row in group], True),
            }
            for group in ([rows] if config.pad_token_id is not None else [[row] for row in rows])
        ]
        if (outputs := self.runner(batches)) is None:
            return None
        logits = torch.cat(outputs).float()
        if config.problem_type == "regression":
            return logits.tolist()
        independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        return (logits.sigmoid() if independent else logits.softmax(1)).tolist()
