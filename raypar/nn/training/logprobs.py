"""Each token's log-probability on any layout, as one differentiable value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raypar.errors import UsageError
from raypar.nn.collectives import mappings
from raypar.nn.layers import chunked_head
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.shards.inventory import unwrapped
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.late_backward import run_forward, with_backward
from raypar.nn.training.microbatches import Microbatch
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
    objective.scores_tokens, objective.temperature = True, temperature
    objective.score = chunked_head.with_entropy if entropy else None
    microbatches = objective.place_all([batch])
    results: list[Tensor] = []

    def conclude(result: Any, microbatch: Microbatch) -> Tensor:
        if microbatch.is_filler:
            return no_loss(result)
        results.append(objective.logprobs(result, microbatch))
        return results[0]

    passes = ObjectivePasses(stages, objective, microbatches, conclude)
    run_forward(passes, model)
    wide = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    values = torch.zeros((2,) * entropy + batch["input_ids"].shape, dtype=wide, device=me.device)
    if results:
        values.copy_(results[0].detach())
    mappings.all_reduce(values, me.group("pp"))  # Only the last stage has them.

    def seed(grads: Sequence[Tensor]) -> None:
        if results:
            passes.seeds[0] = [(results.pop(), grads[0])]

    [values] = with_backward([values], passes, model, seed)
    return (values[0], values[1]) if entropy else values
