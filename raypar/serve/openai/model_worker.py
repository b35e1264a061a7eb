"""The OpenAI application's model, on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from raypar.errors import UsageError
from raypar.llm.encoder_worker import EncoderWorker
from raypar.llm.model_tasks import ModelTask
from raypar.rank.marks import readonly, stateful

FIRST_VERSION = "base"
WORKER = "worker"  # The name that a replica's `ModelWorker` is published under.


@dataclass
class WeightsVersion:
    """The version of the weights that a worker has."""

    name: str = FIRST_VERSION
    number: int = 0  # Of its release.


@stateful()
class ModelWorker(EncoderWorker):
    """Holds the model, which the replica's `LLM` generates with, or which embeds or classifies."""

    def __init__(self, name: str, dtype: str, revision: str | None, task: ModelTask, served_name: str) -> None:
        super().__init__(name, dtype, revision, task)
        self.source = name, revision
        self.version = WeightsVersion()
        self._served_name = served_name
        self._generates = task.name == "generate"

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
