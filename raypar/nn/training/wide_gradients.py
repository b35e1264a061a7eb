"""Float32 gradients of 16-bit weights, and keeping them from the tools that take only the weights' own type."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypar.nn.models import fsdp
from raypar.patches import torch_internals
from raypar.rank import torn
from raypar.rank.cuda_sync import Arguments, after_gradients


def wide_type(dtype: torch.dtype, least: torch.dtype | None) -> torch.dtype:
    """Return the type in which tensors of `dtype` add up."""
    return torch.promote_types(dtype, least or dtype)


def set_gradient(parameter: Any, grad: Tensor) -> None:
    """Give a parameter a gradient, which may be of a wider type."""
    if grad.dtype != parameter.dtype:
        parameter.grad_dtype = None
        _narrow_for_plain_optimizers()
    parameter.grad = grad


@contextlib.contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """In this block the model has no gradients. torch.compile takes no parameter whose `.grad` has another type."""
    fsdp.reshard(model)
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        for parameter in gradients:
            parameter.grad = None
        yield
    finally:
        fsdp.reshard(model)
        for parameter, grad in gradients.items():
            parameter.grad = grad


@contextlib.contextmanager
def adding_up(model: nn.Module) -> Iterator[None]:
    """In this block a backward pass adds to the model's gradients in float32."""
    sums: dict[Tensor, Tensor] = {
        parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None
    }

    def add(parameter: Tensor) -> None:
        if parameter.grad is not None:
            total = sums[parameter].to(wide_type(parameter.dtype, torch.float32))
            sums[parameter], parameter.grad = total.add_(parameter.grad), None

    try:
        with contextlib.ExitStack() as stack:
            for parameter in sums:
                parameter.grad = None
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(add))
            yield
    finally:
        for parameter, total in sums.items():
            set_gradient(parameter, total)


@functools.cache
def _narrow_for_plain_optimizers() -> None:
    """From now on, an optimizer that has no master weights gets each gradient rounded to its weight's type."""
    register_optimizer_step_pre_hook(torch_internals.disable_dynamo(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    def narrow() -> None:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if (grad := parameter.grad) is not None and grad.dtype != parameter.dtype and not torn.is_spoilt(grad):
                parameter.grad = grad.to(parameter.dtype)

    return (args, kwargs) if torn.part_of_nn_optimizer(optimizer) else after_gradients(narrow, args, kwargs)
