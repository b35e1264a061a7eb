"""The OpenAI application's model, on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raypar.errors import UsageError
from raypar.llm.encoder_worker import PooledModel
from raypar.llm.engine_worker import load_model
from raypar.llm.model_tasks import ModelTask
from raypar.rank.marks import readonly, split, stateful
from raypar.rank.state import current

FIRST_VERSION = "base"
WORKER = "worker"  # The name that a replica's `ModelWorker` is published under.


@dataclass
class WeightsVersion:
    """The version of the weights that a worker has."""

    name: str = FIRST_VERSION
    number: int = 0  # Of its release.


@stateful()
class ModelWorker:
    """Holds the model, which the replica's `LLM` generates with, or which embeds or classifies."""

    def __init__(self, name: str, dtype: str, revision: str | None, task: ModelTask, served_name: str) -> None:
        self.model = load_model(name, dtype, revision, task.kind)
        self.source = name, revision
        self.version = WeightsVersion()
        self._served_name = served_name
        self._generates = task.name == "generate"
        if not self._generates:
            self._encoder = PooledModel(self.model, name, revision, task)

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
    def device(self) -> str:
        return current().device.type

    @readonly
    @split(empty="skip", join="list")
    def encode(self, batches: list[dict[str, Any]]) -> Any:
        return self._encoder(batches)
