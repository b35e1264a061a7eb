"""The ready-made application's model, on every rank."""

from __future__ import annotations

from typing import Any, NamedTuple

from raypar.rank.marks import split
from raypar.rank.state import current


class Turn(NamedTuple):
    """One dp replica's next step."""

    keys: list[int]
    joining: dict[int, tuple[list[int], dict[str, Any]]]  # Each one's tokens so far, and how to sample.


class Worker:
    def __init__(self, name: str, dtype: str, revision: str | None, generates: bool) -> None:
        import transformers

        from raypar import nn
        from raypar.nn.inference.generation import Decoder

        if dtype == "auto" and current().device.type == "cpu":
            dtype = "float32"  # Most CPUs are slow with half precision.
        kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForSequenceClassification
        self.model = nn.from_pretrained(name, kind=kind, dtype=None if dtype == "auto" else dtype, revision=revision)
        self.runner: Any = Decoder(self.model) if generates else nn.pipeline(self.model)

    def end_tokens(self) -> set[int]:
        from raypar.nn.inference.generation import end_tokens

        return end_tokens(self.model)

    @split(join="list")
    def step(self, turns: list[Turn]) -> dict[int, int]:
        from raypar.nn.inference.sampling import Sampling

        ((keys, joining),) = turns
        tokens: dict[int, int] = self.runner.step(
            keys, {k: (ids, Sampling(**how)) for k, (ids, how) in joining.items()}
        )
        return tokens

    @split(empty="skip")
    def classify(self, ids: list[list[int]]) -> list[list[float]] | None:
        import torch
        from torch.nn.utils.rnn import pad_sequence

        config = self.model.config
        rows = [torch.tensor(each) for each in ids]
        batches = [
            {
                "input_ids": pad_sequence(each, True, config.pad_token_id or 0),
                "attention_mask": pad_sequence([torch.ones_like(row) for row in each], True),
            }
            for each in ([rows] if config.pad_token_id is not None else [[row] for row in rows])
        ]
        if (outputs := self.runner(batches)) is None:
            return None
        logits = torch.cat(outputs).float()
        if config.problem_type == "regression":
            return logits.tolist()
        independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        return (logits.sigmoid() if independent else logits.softmax(1)).tolist()
