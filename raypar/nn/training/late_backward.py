"""Running all forward passes now, and the backward passes when autograd reaches what the caller has made of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.training import wide_gradients
from raypar.nn.training.passes import ObjectivePasses

# Takes the gradient of each value, or None, and sets the passes' `seeds`.
Seed = Callable[[Sequence[Any]], None]


def run_forward(passes: ObjectivePasses, model: nn.Module) -> None:
    """Run only the forward passes of the plan."""
    with wide_gradients.set_aside(model):
        passes.run([step for step in passes.plan if step.of.forward])
    passes.finish()


def with_backward(values: Sequence[Tensor], passes: ObjectivePasses, model: nn.Module, seed: Seed) -> list[Tensor]:
    """Return detached values as tensors whose backward pass runs that of the stages. All stages must start it alike."""
    if not torch.is_grad_enabled():
        return list(values)
    backward: Any = _Backward
    return list(backward.apply(torch.empty(0, requires_grad=True), [(passes, model, seed)], values))


class _Backward(torch.autograd.Function):
    """Runs the stages' backward passes once the gradients of the results are known."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, waiting: list[Any], values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.waiting = waiting
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        if not ctx.waiting:
            raise UsageError("This result takes one backward pass. Add the losses up, and call it once.")
        passes, model, seed = ctx.waiting.pop()
        seed(grads)
        with wide_gradients.adding_up(model):
            passes.run([step for step in passes.plan if not step.of.forward])
        passes.finish()
        return None, None, None
