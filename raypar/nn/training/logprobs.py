"""Each token's log-probability on any layout, as one differentiable value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives import mappings
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.shards.inventory import unwrapped
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.microbatches import Microbatch, rows_of
from raypar.nn.training.passes import ObjectivePasses


def logprobs(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Each token's log-probability given those before it, in the shape of `input_ids`, on every rank of the replica.

    It is 0 for a row's first token, and where `labels` is -100; with no labels, for padding and for each packed
    document's first token. Every rank calls `backward` on the same summed loss, and then `reduce_gradients`.
    """
    if unwrapped(model) is not model:
        raise UsageError("logprobs runs the model's parts itself. Pass it without DDP or torch.compile around it.")
    model = without_peft(model)
    stages = stages_of(model)
    me = stages.me
    objective = CausalLMObjective.required(objective_for(model, me))
    microbatches = objective.place_all([batch])
    results: list[Tensor] = []

    def conclude(result: Any, microbatch: Microbatch) -> Tensor:
        results.append(objective.logprobs(result, microbatch))
        return results[0]

    passes = ObjectivePasses(stages, objective, microbatches, conclude)
    passes.run([step for step in passes.plan if step.of.forward])
    passes.finish()
    wide = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    values = torch.zeros(batch["input_ids"].shape, dtype=wide, device=me.device)
    if results:
        values.copy_(results[0].detach())
    mappings.all_reduce(values, me.group("pp"))  # Only the last stage has them.
    if not torch.is_grad_enabled():
        return values
    backward: Any = _Backward
    tracked: Tensor = backward.apply(values.requires_grad_(), passes, rows_of(batch))
    return tracked


class _Backward(torch.autograd.Function):
    """Runs the stages' backward passes once the gradient of the result is known."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, passes: ObjectivePasses, rows: int) -> Tensor:
        ctx.waiting = [passes]
        ctx.rows = rows
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if not ctx.waiting:
            raise UsageError("The result of logprobs takes one backward pass. Add the losses up, and call it once.")
        passes = ctx.waiting.pop()
        passes.run([step for step in passes.plan if not step.of.forward], grad if ctx.rows else None)
        passes.finish()
        return None, None, None
