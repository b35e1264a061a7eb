"""The OpenAI application's model, on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from raypar.errors import UsageError
from raypar.llm.engine_worker import load_model
from raypar.rank.marks import readonly, split, stateful

FIRST_VERSION = "base"
WORKER = "worker"  # The name that a replica's `ModelWorker` is published under.


@dataclass
class WeightsVersion:
    """The version of the weights that a worker has."""

    name: str = FIRST_VERSION
    number: int = 0  # Of its release.


@stateful()
class ModelWorker:
    """Holds the model, which the replica's `LLM` generates with, or which classifies."""

    def __init__(self, name: str, dtype: str, revision: str | None, generates: bool, served_name: str) -> None:
        import transformers

        from raypar import nn

        self.model = load_model(
            name, dtype, revision, None if generates else transformers.AutoModelForSequenceClassification
        )
        self.source = name, revision
        self.version = WeightsVersion()
        self._served_name = served_name
        self._generates = generates
        if not generates:
            self._pipeline = nn.pipeline(self.model)

    @property
    def version_name(self) -> str:
        return self.version.name

    @readonly
    def require_adapter_fit(self, name: str, shapes: Mapping[str, tuple[int, int]]) -> None:
        """Raise unless this model can serve such an adapter under this name."""
        from raypar.nn.inference.adapter_mix import require_fit

        if name == self._served_name or not self._generates:
            raise UsageError(f"{name!r} is the model's own name, or the model does not generate. Choose another.")
        require_fit(self.model, shapes)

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
        if (outputs := self._pipeline(batches)) is None:
            return None
        logits = torch.cat(outputs).float()
        if config.problem_type == "regression":
            return logits.tolist()
        independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        return (logits.sigmoid() if independent else logits.softmax(1)).tolist()
