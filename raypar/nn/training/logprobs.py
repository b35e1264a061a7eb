"""Each token's log-probability on any layout, as one differentiable value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raypar.errors import UsageError
from raypar.nn.collectives import mappings
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.shards.inventory import unwrapped
from raypar.nn.training import wide_gradients
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.microbatches import Microbatch, rows_of
from raypar.nn.training.objectives import no_loss
from raypar.nn.training.passes import ObjectivePasses


def logprobs(model: nn.Module, batch: Mapping[str, Tensor], *, temperature: float = 1.0, entropy: bool = False) -> Any:
    """Each token's log-probability given those before it, in the shape of `input_ids`, on every rank of the replica.

    It is 0 for a row's first token, and where `labels` is -100; with no labels, for padding and for each packed
    document's first token. Every rank calls `backward` on the same summed loss, and then `reduce_gradients`.

    Args:
        temperature: Divides the logits. An `Answer`'s own log-probabilities are those at 1.
        entropy: Return a pair: the log-probabilities, and the entropy of the distribution at each of those places.
    """
    if not 0 < temperature < math.inf:
        raise UsageError(f"temperature must be above 0, not {temperature!r}.")
    if isinstance(model, DistributedDataParallel):
        raise UsageError("logprobs runs the model's stages itself. Pass it without DDP around it.")
    stages = stages_of(without_peft(unwrapped(model)))
    me = stages.me
    objective = CausalLMObjective.required(objective_for(model, me))
    objective.scores_tokens, objective.temperature, objective.with_entropy = True, temperature, entropy
    microbatches = objective.place_all([batch])
    results: list[Tensor] = []

    def conclude(result: Any, microbatch: Microbatch) -> Tensor:
        if microbatch.is_filler:
            return no_loss(result)
        results.append(objective.logprobs(result, microbatch))
        return results[0]

    passes = ObjectivePasses(stages, objective, microbatches, conclude)
    with wide_gradients.set_aside(model):
        passes.run([step for step in passes.plan if step.of.forward])
    passes.finish()
    wide = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    values = torch.zeros((2,) * entropy + batch["input_ids"].shape, dtype=wide, device=me.device)
    if results:
        values.copy_(results[0].detach())
    mappings.all_reduce(values, me.group("pp"))  # Only the last stage has them.
    if torch.is_grad_enabled():
        backward: Any = _Backward
        values = backward.apply(values.requires_grad_(), passes, model, rows_of(batch))
    return (values[0], values[1]) if entropy else values


class _Backward(torch.autograd.Function):
    """Runs the stages' backward passes once the gradient of the result is known."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, passes: ObjectivePasses, model: nn.Module, rows: int) -> Tensor:
        ctx.waiting = [passes]
        ctx.model = model
        ctx.rows = rows
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        if not ctx.waiting:
            raise UsageError("The result of logprobs takes one backward pass. Add the losses up, and call it once.")
        passes = ctx.waiting.pop()
        with wide_gradients.adding_up(ctx.model):
            passes.run([step for step in passes.plan if not step.of.forward], grad if ctx.rows else None)
        passes.finish()
        return None, None, None, None
