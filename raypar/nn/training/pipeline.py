"""Running a model's stages on microbatches.

torch.distributed.pipelining fixes every microbatch's shape in advance, so the schedule is run here.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.checks.replicas import check_replicas, make_equal
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.rng.seeds import same_draws_again
from raypar.nn.rng.tp_rng import share_generators
from raypar.nn.shards import parts
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import inventory
from raypar.nn.training.buckets import OverlappedReducer
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.gradients import reduce_gradients
from raypar.nn.training.microbatches import Microbatch, cut, unambiguous
from raypar.nn.training.objectives import Loss
from raypar.nn.training.passes import ObjectivePasses
from raypar.nn.training.router_loss import RouterLoss, is_balanced
from raypar.rank.context import Rank

STEPS_PER_CHECK = 256


def pipeline(
    model: nn.Module, *, microbatches: int | None = None, loss: Loss | None = None, logprobs: bool = False
) -> Pipeline:
    """Cut `model` down to this stage's layers, in place, and return what runs it. It works on any layout, pp=1 too.

    Args:
        model: One of transformers', a `torch.nn.Sequential`, or a module whose layers are a `ModuleList`. Make its
            optimizer after this call.
        microbatches: How many parts a batch's rows are cut into. The default is `pp`.
        loss: A function of `(output, microbatch)` that returns the *sum* of its losses and their number. The default
            is cross-entropy: on the next token for a causal language model, and else on the labels or targets.
        logprobs: The output is what `nn.logprobs` gives, and not the logits, which are then never gathered.
    """
    return Pipeline(model, microbatches, loss, logprobs)


class Pipeline:
    """Runs this rank's stage of a model. `pipeline` makes it.

    Give all ranks of a replica the same batch, or the same list of microbatches.
    """

    def __init__(self, model: nn.Module, microbatches: int | None, loss: Loss | None, logprobs: bool = False) -> None:
        if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
            raise UsageError(f"microbatches must be a whole number above 0, not {microbatches!r}.")
        self.model = model
        model = without_peft(model)
        if info_of(model).stages is None:
            make_equal(model, rank_of(model), "dp", "cp", "pp")
            if rank_of(model).size("tp") > 1 and not parts.axes_of(model):
                # Weights that differ over tp may be shards of the user's, so none is overwritten.
                check_replicas(model)
        self._stages = stages_of(model)
        self._loss = loss
        self._me = self._stages.me
        self._objective = objective_for(model, self._me)
        self._output = CausalLMObjective.required(self._objective).logprobs if logprobs else self._objective.output
        self._steps = _StepCounter(self._me)
        self._count = microbatches or self._me.size("pp")

    def step(self, batch: Any) -> float:
        """Run forward and backward. Return the mean loss over all replicas' tokens, and add its gradient to `.grad`.

        Under `torch.no_grad()` it only returns that loss. If it fails, `.grad` is left as it was.
        """
        microbatches = self._objective.place_all(cut(unambiguous(batch), self._count))
        self._objective.uses_default_loss = self._loss is None
        share_generators(self._me)
        balance = RouterLoss(self._objective.model, self._me) if is_balanced(self._objective.model) else None
        auxiliary: Tensor | int = 0
        if balance or not torch.is_grad_enabled():
            with (
                same_draws_again(self._me.device) if torch.is_grad_enabled() else contextlib.nullcontext(),
                torch.no_grad(),
            ):
                totals = self._losses(microbatches, balance)
            mappings.all_reduce(totals, device_group(self._me, "dp", "cp"))
            auxiliary = balance.settle(totals[1]) if balance else 0
        if torch.is_grad_enabled():
            if not self._steps.next() % STEPS_PER_CHECK:
                check_replicas(self.model)
            totals = self._accumulate(microbatches, balance)
            mappings.all_reduce(totals, device_group(self._me, "dp", "cp"))
        return float(totals[0] / totals[1].clamp(min=1) + auxiliary)

    @torch.no_grad()
    def __call__(self, batch: Any) -> Any:
        """Return the output (a Hugging Face model's logits) on the last stage, and None on the others.

        For a list of microbatches, it is a list.
        """
        outputs: list[Any] = []
        self._objective.uses_default_loss = False
        microbatches = self._objective.place_all(cut(batch, self._count))
        passes = ObjectivePasses(
            self._stages, self._objective, microbatches, lambda *result: outputs.append(self._output(*result))
        )
        passes.run(passes.plan)
        passes.finish()
        return None if not outputs else outputs if isinstance(batch, list) else torch.cat(outputs)

    def _accumulate(self, microbatches: list[Microbatch], balance: RouterLoss | None) -> Tensor:
        """Work out this step's gradients apart from the earlier ones, which are reduced already, and add them."""
        earlier = {parameter: parameter.grad for parameter in self.model.parameters()}
        try:
            for parameter in earlier:
                parameter.grad = None
            overlap = OverlappedReducer(self._overlapped(), device_group(self._me, "dp", "cp"))
            totals = self._losses(microbatches, balance, overlap)
            sums = overlap.finish()
            count = reduce_gradients(self.model, totals[1])
        except BaseException:
            for parameter, grad in earlier.items():
                parameter.grad = grad
            raise
        for parameter, grad in earlier.items():
            early = sums[parameter].div_(max(1, count)) if parameter in sums else None
            terms = [tensor for tensor in (grad, early, parameter.grad) if tensor is not None]
            parameter.grad = functools.reduce(Tensor.add_, terms) if terms else None
        return totals

    def _overlapped(self) -> list[Tensor]:
        """The parameters whose gradients can be summed over the replicas during the backward pass."""
        if device_group(self._me, "dp", "cp").size() == 1:
            return []
        held = inventory(self._objective.model)
        return [
            shard.tensor
            for name, shard in held.items()
            if shard.tensor.requires_grad and not shard.is_expert and name not in self._stages.tied
        ]

    def _losses(
        self, microbatches: list[Microbatch], balance: RouterLoss | None, overlap: OverlappedReducer | None = None
    ) -> Tensor:
        """Run the microbatches, and return the sum of this replica's losses and their number."""
        totals = torch.zeros(2, dtype=torch.float64, device=self._me.device)

        def conclude(result: Any, microbatch: Microbatch) -> Tensor:
            given = self._loss(self._output(result, microbatch), microbatch.on_device) if self._loss else None
            if self._loss and not (isinstance(given, tuple) and len(given) == 2):
                raise UsageError(f"loss must return (sum of losses, their number), not a {type(given).__name__}.")
            total, count = given or self._objective.loss(result, microbatch)
            totals[0] += total.detach()
            totals[1] += count
            return total

        passes = ObjectivePasses(self._stages, self._objective, microbatches, conclude, balance)
        last = max((at for at, step in enumerate(passes.plan) if step.action == "run"), default=0)
        passes.run(passes.plan[:last])
        with overlap.last_pass() if overlap else contextlib.nullcontext():
            passes.run(passes.plan[last:])
        passes.finish()
        mappings.all_reduce(totals, self._me.group("pp"))
        return totals


class _StepCounter:
    """Counts calls alike on all ranks. It starts again after a failed call, which may have left their counts apart."""

    def __init__(self, me: Rank) -> None:
        self._me = me
        self._calls = 0
        self._epoch: int | None = None

    def next(self) -> int:
        if self._me.process.epoch != self._epoch:
            self._epoch, self._calls = self._me.process.epoch, 0
        self._calls += 1
        return self._calls
