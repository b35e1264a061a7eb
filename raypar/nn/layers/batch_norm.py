"""Batch normalisation with the statistics of all replicas' rows. torch's `SyncBatchNorm` runs only on GPUs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raypar.nn.collectives import mappings


class BatchNormOverGroup(TorchFunctionMode):
    """In this block, batch norms in training take in the whole group's rows. Without `counts`, not this rank's."""

    def __init__(self, group: ProcessGroup, counts: bool) -> None:
        super().__init__()
        self._summed = functools.partial(mappings.summed, group=group)
        self._counts = counts

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            bound = inspect.signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            if bound.arguments.pop("training"):
                return self._normalised(**bound.arguments)
        return func(*args, **(kwargs or {}))

    def _normalised(
        self, input: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float
    ) -> Tensor:
        values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        count = self._summed(values.new_full((), values[..., 0].numel() * self._counts))

        def mean_of(terms: Tensor) -> Tensor:
            return mappings.paired(terms.flatten(0, -2).sum(0) * self._counts, self._summed, self._summed) / count

        mean = mean_of(values)
        variance = mean_of((centred := values - mean).square())
        if running_mean is not None:
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
        output = centred * (variance + eps).rsqrt() * (1 if weight is None else weight) + (0 if bias is None else bias)
        return output.movedim(-1, 1).to(input.dtype)
