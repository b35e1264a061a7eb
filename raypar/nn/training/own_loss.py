"""Finding out over how many terms a model has averaged its own loss, so that microbatches and replicas add up exactly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = (
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
)
_WEIGHTED_BY_ELEMENT = functional.mse_loss, functional.l1_loss, functional.huber_loss
_BY_CLASS = functional.cross_entropy, functional.nll_loss


class LossWatch(TorchFunctionMode):
    """Notes the results and counts of torch's loss functions, which it has compute in float32."""

    def __init__(self, counts_weights: bool = False) -> None:
        """With `counts_weights`, a mean with weights for its classes is seen too. Its count is their sum, maybe below 1."""
        super().__init__()
        self._counts_weights = counts_weights
        self._terms: list[tuple[Tensor, float]] = []

    def count_of(self, loss: Tensor) -> float | None:
        """Return the number of terms in a loss, 0 if it is a sum, or None if it is no plain mean or sum of those seen."""
        if len({count for _, count in self._terms}) != 1:
            return None
        total = sum(float(term.detach()) for term, _ in self._terms)
        is_made_of_them = any(
            abs(float(loss.detach()) - made) <= 1e-5 * abs(made) for made in (total, total / len(self._terms))
        )
        return self._terms[0][1] if is_made_of_them or not loss.isfinite() else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (*_ELEMENTWISE, *_BY_CLASS, functional.ctc_loss):
            return func(*args, **(kwargs or {}))
        bound = inspect.signature(func).bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        given = {
            name: value.float()
            if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
            else value
            for name, value in bound.arguments.items()
        }
        is_seen = given.get("weight") is None or (self._counts_weights and func not in _WEIGHTED_BY_ELEMENT)
        if given["reduction"] == "none" or not is_seen:
            return func(**given)
        count = _count(func, given) if given["reduction"] == "mean" else 0
        self._terms.append((loss := func(**given if count else given | {"reduction": "sum"}), count))
        return loss


def _count(func: Callable[..., Any], given: dict[str, Any]) -> float:
    if func is functional.ctc_loss:
        return given["log_probs"].size(1)  # type: ignore[no-any-return]
    target: Tensor = given["target"]
    if func not in _BY_CLASS:
        return int(torch.broadcast_shapes(given["input"].shape, target.shape).numel())
    if target.is_floating_point():
        return target[:, 0].numel()
    counted = target.ne(given["ignore_index"])
    return int(counted.sum()) if given["weight"] is None else float(given["weight"][target[counted]].sum())
