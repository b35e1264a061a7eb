"""Running a model's stages on microbatches.

torch.distributed.pipelining fixes every microbatch's shape in advance, so the schedule is run here.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.checks.replicas import check_replicas, make_equal
from raypar.nn.collectives import host, mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.models import fsdp
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.rng.seeds import same_draws_again
from raypar.nn.rng.tp_rng import share_generators
from raypar.nn.shards import parts
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import unwrapped
from raypar.nn.training import throughput, wide_gradients
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.gradient_sums import GradientSums
from raypar.nn.training.microbatches import Microbatch, cut, unambiguous
from raypar.nn.training.objectives import Loss, no_loss
from raypar.nn.training.passes import ObjectivePasses
from raypar.nn.training.router_loss import RouterLoss, is_balanced
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import settle

STEPS_PER_CHECK = 256


def pipeline(
    model: nn.Module,
    *,
    microbatches: int | None = None,
    loss: Loss | None = None,
    logprobs: bool = False,
    compile: bool = False,
    grad_dtype: torch.dtype | None = torch.float32,
) -> Pipeline:
    """Cut `model` down to this stage's layers, in place, and return what runs it. It works on any layout, pp=1 too.

    Args:
        model: One of transformers', a `torch.nn.Sequential`, or a module whose layers are a `ModuleList`. Make its
            optimizer after this call.
        microbatches: How many parts a batch's rows are cut into. The default is `pp`.
        loss: A function of `(output, microbatch)` that returns the *sum* of its losses and their number. The default
            is a Hugging Face model's own, and for any other the cross-entropy of the labels or targets.
        logprobs: The output is what `nn.logprobs` gives, and not the logits, which are then never held whole.
        compile: Have `torch.compile` take each layer, once for all of a kind, and a language model's loss.
        grad_dtype: Narrower weights' gradients add up, and are reduced, in this type. With None, in their own.
    """
    return Pipeline(model, microbatches, loss, logprobs, compile, grad_dtype)


class Pipeline:
    """Runs this rank's stage of a model. `pipeline` makes it.

    Give all ranks of a replica the same batch, or the same list of microbatches.
    """

    def __init__(
        self,
        model: nn.Module,
        microbatches: int | None,
        loss: Loss | None,
        logprobs: bool = False,
        compile: bool = False,
        grad_dtype: torch.dtype | None = torch.float32,
    ) -> None:
        if grad_dtype is not None and not (isinstance(grad_dtype, torch.dtype) and grad_dtype.is_floating_point):
            raise UsageError(f"grad_dtype must be a floating type of torch, or None, not {grad_dtype!r}.")
        if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
            raise UsageError(f"microbatches must be a whole number above 0, not {microbatches!r}.")
        self.model = model
        model = without_peft(unwrapped(model))
        if info_of(model).stages is None:
            make_equal(model, rank_of(model), "dp", "cp", "pp")
            if rank_of(model).size("tp") > 1 and not parts.axes_of(model):
                # Weights that differ over tp may be shards of the user's, so none is overwritten.
                check_replicas(model)
        self._stages = stages_of(model)
        self._loss = loss
        self._me = self._stages.me
        self._objective = objective_for(self.model, self._me)
        self._objective.is_compiled = compile
        for layer in (self._stages.called_layers or [model]) if compile else ():
            layer.compile()
        self._logprobs = logprobs
        self._grad_dtype = grad_dtype
        self._output = CausalLMObjective.required(self._objective).logprobs if logprobs else self._objective.output
        self._steps = _StepCounter(self._me)
        self._count = microbatches or self._me.size("pp")

    def step(self, batch: Any) -> float:
        """Run forward and backward. Return the mean loss over all replicas' tokens, and add its gradient to `.grad`.

        Under `torch.no_grad()` it only returns that loss. If it fails, `.grad` is left as it was; but gradients of earlier
        steps that it has begun to add to are refused until `zero_grad()`.
        """
        objective, me, began = self._objective, self._me, time.monotonic()
        objective.uses_default_loss = self._loss is None
        objective.scores_tokens = self._loss is None or self._logprobs
        microbatches = objective.place_all(cut(batch := unambiguous(batch), self._count))
        objective.is_in_parts = len(microbatches) > 1 or me.size("dp") > 1
        share_generators(me)
        balance = RouterLoss(objective.model, me) if is_balanced(objective.model) else None
        auxiliary: Tensor | int = 0
        count = None
        if balance or not torch.is_grad_enabled():
            again = same_draws_again(me.device) if torch.is_grad_enabled() else contextlib.nullcontext()
            with again, torch.no_grad(), wide_gradients.set_aside(self.model):
                totals = self._losses(microbatches, balance)
            mappings.all_reduce(totals, me.group("pp"))
            mappings.all_reduce(totals, device_group(me, "dp", "cp"))
            auxiliary, count = balance.settle() if balance else 0, totals[1].clamp(min=1)
            if not torch.is_grad_enabled():
                return float(totals[0] / count + auxiliary)
        if not self._steps.next() % STEPS_PER_CHECK:
            fsdp.reshard(self.model)
            check_replicas(self.model)
        may_scale = not _computes_in_float16(self.model, me)
        if count is None and self._loss is None and objective.counts_ahead and may_scale:
            count = self._over_replicas([objective.count(part) for part in microbatches if not part.is_filler])
        # A loss of the user's gives its count only as it runs. With several microbatches, that is too late for the mean.
        is_single = self._count == 1 and not isinstance(batch, list) and may_scale
        sums = GradientSums(self.model, self._grad_dtype, are_means=count is not None or is_single)
        with sums.collecting():
            if sums.has_earlier:
                settle(me.process)  # So that another replica's bad batch does not cost those gradients.
            totals = self._losses(microbatches, balance, sums, count, counts_late=count is None and is_single)
            if balance and me.coords.pp == me.size("pp") - 1:  # Each rank adds its tokens' share of it.
                totals[0] += auxiliary * totals[1]
            total, tokens = sums.finish(totals)
        if isinstance(objective, CausalLMObjective):
            throughput.count_step(objective.model, microbatches, began, me)
        return total / max(1, tokens)

    @torch.no_grad()
    def __call__(self, batch: Any) -> Any:
        """Return the output (a Hugging Face model's logits) on the last stage, and None on the others.

        For a list of microbatches, it is a list.
        """
        outputs: list[Any] = []

        def keep(result: Any, microbatch: Microbatch) -> None:
            if not microbatch.is_filler:
                outputs.append(self._output(result, microbatch))

        self._objective.uses_default_loss = False
        self._objective.scores_tokens = self._logprobs
        microbatches = self._objective.place_all(cut(batch, self._count))
        passes = ObjectivePasses(self._stages, self._objective, microbatches, keep)
        with wide_gradients.set_aside(self.model):
            passes.run(passes.plan)
        passes.finish()
        return None if not outputs else outputs if isinstance(batch, list) else torch.cat(outputs)

    def _over_replicas(self, counts: list[int | Tensor]) -> Tensor:
        """Return the sum of all replicas' counts, or 1 if that is 0. It does not wait for the device."""
        known = sum(count for count in counts if not isinstance(count, Tensor))
        total = host.upload(torch.tensor(known, dtype=torch.float64, device="cpu"), self._me.device)
        for count in counts:
            if isinstance(count, Tensor):
                total += count
        mappings.all_reduce(total, device_group(self._me, "dp", "cp"))
        return total.clamp(min=1)

    def _losses(
        self,
        microbatches: list[Microbatch],
        balance: RouterLoss | None,
        sums: GradientSums | None = None,
        count: Tensor | None = None,
        counts_late: bool = False,
    ) -> Tensor:
        """Run the microbatches. The last stage returns the sum of this rank's losses and their number, and others zeros.

        The backward passes start from each loss over `count`, or with `counts_late` over that of the only microbatch.
        """
        totals = torch.zeros(2, dtype=torch.float64, device=self._me.device)

        def conclude(result: Any, microbatch: Microbatch) -> Tensor:
            if microbatch.is_filler:
                if counts_late:
                    self._over_replicas([])
                return no_loss(result)
            given = self._loss(self._output(result, microbatch), microbatch.on_device) if self._loss else None
            if self._loss and not (isinstance(given, tuple) and len(given) == 2):
                raise UsageError(f"loss must return (sum of losses, their number), not a {type(given).__name__}.")
            total, terms = given or self._objective.loss(result, microbatch)
            totals[0] += total.detach()
            totals[1] += terms
            divisor = self._over_replicas([totals[1]]) if counts_late else count
            return total if divisor is None else total / divisor

        passes = ObjectivePasses(self._stages, self._objective, microbatches, conclude, balance)
        if counts_late and not microbatches and self._me.coords.pp == self._me.size("pp") - 1:
            self._over_replicas([])
        for is_last, steps in itertools.groupby(passes.plan, lambda step: step.of.microbatch == len(microbatches) - 1):
            if sums is not None:
                sums.is_last_pass = is_last
            passes.run(list(steps))
        passes.finish()
        return totals


def _computes_in_float16(model: nn.Module, me: Rank) -> bool:
    """Whether the gradients of a mean over many tokens may underflow, so that they must be those of the sum."""
    is_cast = torch.is_autocast_enabled(me.device.type) and torch.get_autocast_dtype(me.device.type) is torch.float16
    return is_cast or any(parameter.dtype is torch.float16 for parameter in model.parameters())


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
