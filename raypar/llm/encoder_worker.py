"""The ranks' side of embedding and classifying."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raypar.llm.engine_worker import load_model
from raypar.llm.model_tasks import DenseLayer, ModelTask
from raypar.rank.marks import readonly, split, stateful
from raypar.rank.state import current

if TYPE_CHECKING:
    from torch import Tensor


@stateful()
class EncoderWorker:
    """Runs batches of texts through a model that nothing trains, and pools its outputs."""

    def __init__(self, name: str, dtype: Any, revision: str | None, task: ModelTask) -> None:
        self.model = load_model(name, dtype, revision, task.kind)
        if task.name != "generate":
            self._encoder = PooledModel(self.model, name, revision, task)

    @readonly
    def device(self) -> str:
        return current().device.type

    @readonly
    @split(empty="skip", join="list")
    def encode(self, batches: list[dict[str, Any]]) -> Any:
        return self._encoder(batches)


class PooledModel:
    """A model, and what sentence-transformers would run after it."""

    def __init__(self, model: Any, name: str, revision: str | None, task: ModelTask) -> None:
        import safetensors.torch
        import transformers

        from raypar import nn

        self._pipeline = nn.pipeline(model)
        self._task = task
        self._weights = {
            step: safetensors.torch.load_file(
                transformers.utils.cached_file(name, f"{step.folder}/model.safetensors", revision=revision)
            )
            for step in task.after_pooling
            if isinstance(step, DenseLayer)
        }

    def __call__(self, batches: Sequence[dict[str, Any]]) -> Any:
        """Return an array with a row for each text, or None on a stage that is not the last.

        A batch has arrays, padded on the right. `pooled` marks the tokens that count.
        """
        import torch

        given = [{name: torch.tensor(array) for name, array in batch.items()} for batch in batches]
        if (outputs := self._pipeline(given)) is None:
            return None
        if self._task.pooling:
            outputs = [
                self._vectors(hidden.float(), batch["pooled"].to(hidden.device))
                for hidden, batch in zip(outputs, given, strict=True)
            ]
        return torch.cat(outputs).float().cpu().numpy()

    def _vectors(self, hidden: Tensor, mask: Tensor) -> Tensor:
        import torch

        vectors = torch.cat([_pool(mode, hidden, mask) for mode in self._task.pooling], 1)
        for step in self._task.after_pooling:
            if isinstance(step, DenseLayer):
                own = {name.removeprefix("linear."): tensor.to(vectors) for name, tensor in self._weights[step].items()}
                vectors = getattr(torch.nn, step.activation)()(torch.nn.functional.linear(vectors, **own))
            else:
                vectors = torch.nn.functional.normalize(vectors)
        return vectors


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    import torch

    places = torch.arange(1, mask.size(1) + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (mask * (places if mode == "lasttoken" else 1)).argmax(1)
        return hidden[torch.arange(len(hidden), device=mask.device), chosen]
    if mode == "max":
        return hidden.masked_fill(~mask[:, :, None], -torch.inf).amax(1)
    weights = (mask * (places if mode == "weightedmean" else 1)).to(hidden.dtype)
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (weights[:, None] @ hidden)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
