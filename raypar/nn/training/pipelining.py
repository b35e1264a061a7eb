"""Running a model's stages on microbatches.

torch.distributed.pipelining fixes every microbatch's shape in advance, so the schedule is run here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.nn.core import ops
from raypar.nn.core.host import device_group
from raypar.nn.core.inputs import Counter
from raypar.nn.core.inventory import inventory, make_equal, rank_of
from raypar.nn.core.relay import Arrival, Relay
from raypar.nn.core.replicas import check_replicas
from raypar.nn.models.lora import without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.training.gradients import reduce_gradients
from raypar.nn.training.objectives import Loss, Microbatch, map_tensors, objective_for
from raypar.nn.training.schedule import Pass, steps

STEPS_PER_CHECK = 256


def pipeline(model: nn.Module, *, microbatches: int | None = None, loss: Loss | None = None) -> Pipeline:
    """Cut `model` down to this stage's layers, in place, and return what runs it. It works on any layout, pp=1 too.

    Args:
        model: One of a known Hugging Face family, or a `torch.nn.Sequential`. Make its optimizer after this call.
        microbatches: How many parts a batch's rows are cut into. The default is `pp`.
        loss: A function of `(output, microbatch)` that returns the *sum* of its losses and their number. The default
            is cross-entropy: on the next token for a causal language model, and else on the labels or targets.
    """
    return Pipeline(model, microbatches, loss)


class Pipeline:
    """Made by `pipeline`. Give all ranks of a replica the same batch, or the same list of microbatches."""

    def __init__(self, model: nn.Module, microbatches: int | None, loss: Loss | None) -> None:
        if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
            raise UsageError(f"microbatches must be a whole number above 0, not {microbatches!r}.")
        self.model = model
        model = without_peft(model)
        if "_raypar_stages" not in vars(model):
            make_equal(model, rank_of(model), "dp", "cp", "pp")
        self._stages = stages_of(model)
        self._loss = loss
        self._me = self._stages.me
        self._objective = objective_for(model, self._me)
        self._steps = Counter(self._me)
        self._count = microbatches or self._me._geometry.pp

    def step(self, batch: Any) -> float:
        """Run forward and backward. Return the mean loss over all replicas' tokens, and add its gradient to `.grad`.

        Under `torch.no_grad()` it only returns that loss. If it fails, `.grad` is left as it was.
        """
        totals = torch.zeros(2, dtype=torch.float64, device=self._me.device)

        def loss(result: Any, microbatch: Microbatch) -> Tensor:
            objective = self._objective
            given = self._loss(objective.output(result, microbatch), microbatch.on_device) if self._loss else None
            if self._loss and not (isinstance(given, tuple) and len(given) == 2):
                raise UsageError(f"loss must return (sum of losses, their number), not a {type(given).__name__}.")
            total, count = given or objective.loss(result, microbatch)
            totals[0] += total.detach()
            totals[1] += count
            return total

        training = torch.is_grad_enabled()
        if training and not self._steps.next() % STEPS_PER_CHECK:
            check_replicas(self.model)
        earlier = {each: each.grad for each in self.model.parameters()} if training else {}
        for parameter in earlier:
            parameter.grad = None
        try:
            self._run(batch, loss, training)
            ops.all_reduce(totals, self._me.group("pp"))
            if training:
                self._sum_tied()
                reduce_gradients(self.model, totals[1])
        except BaseException:
            for parameter, grad in earlier.items():
                parameter.grad = grad
            raise
        for parameter, grad in earlier.items():
            if grad is not None:
                parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)
        ops.all_reduce(totals, device_group(self._me, "dp", "cp"))
        return float(totals[0] / totals[1].clamp(min=1))

    @torch.no_grad()
    def __call__(self, batch: Any) -> Any:
        """Return the output (a Hugging Face model's logits) on the last stage, and None on the others.

        For a list of microbatches, it is a list.
        """
        outputs: list[Any] = []
        self._run(batch, lambda result, microbatch: outputs.append(self._objective.output(result, microbatch)), False)
        return None if not outputs else outputs if isinstance(batch, list) else torch.cat(outputs)

    def _run(self, batch: Any, conclude: Callable[[Any, Microbatch], Any], backward: bool) -> None:
        layout = self._me._geometry
        relay = Relay(self._me)
        microbatches = self._microbatches(batch)
        arrivals: dict[Pass, Arrival] = {}
        # This and the next are keyed by chunk and microbatch, and kept until their last use.
        inputs: dict[tuple[int, int], Tensor] = {}
        outputs: dict[tuple[int, int], Any] = {}
        plan = steps(self._me.coords.pp, layout.pp, len(self._stages.chunks), len(microbatches), backward)
        with self._objective.prepared():
            for action, each in plan:
                key = each.chunk, each.microbatch
                match action, each.forward:
                    case "receive", True:
                        arrivals[each] = relay.receive_activation()
                    case "run", True:
                        entry = arrivals.pop(each).take() if each.chunk else None
                        if entry is not None and entry.requires_grad and backward:
                            inputs[key] = entry
                        outputs[key] = self._forward(each.chunk, entry, microbatches[each.microbatch], conclude)
                    case "send", True:
                        relay.send_activation(outputs[key] if backward else outputs.pop(key))
                    case "receive", False if outputs[key].requires_grad:
                        arrivals[each] = relay.receive_gradient(outputs[key])
                    case "run", False:
                        output = outputs.pop(key)
                        if output.requires_grad:
                            output.backward(arrivals.pop(each).take() if each in arrivals else None)
                    case "send", False if key in inputs:
                        relay.send_gradient(inputs.pop(key))
        relay.finish()

    def _forward(
        self, chunk: int, entry: Tensor | None, microbatch: Microbatch, conclude: Callable[[Any, Microbatch], Any]
    ) -> Any:
        if entry is not None and entry.requires_grad:
            entry = entry.clone()  # A layer may work in place, which a leaf does not allow.
        output = self._stages.run(chunk, entry, partial(self._objective.forward, microbatch, entry))
        return conclude(output, microbatch) if chunk == self._stages.count - 1 else output

    def _microbatches(self, batch: Any) -> list[Microbatch]:
        if not isinstance(batch, list):
            bounds = share_bounds(_rows(batch), self._count)
            batch = [map_tensors(batch, itemgetter(slice(*rows))) for rows in bounds]
        return [self._objective.place(each) for each in batch if _rows(each) or self._objective.runs_on_nothing]

    def _sum_tied(self) -> None:
        """A weight that several stages hold gets the sum of their gradients."""
        held = inventory(without_peft(self.model)) if self._stages.tied else {}
        ends = self._me._geometry._stages("embedding")
        for name, stages in self._stages.tied.items():
            kind = "embedding" if stages == ends else "pp"
            if kind == "pp" or name in held:
                own = held[name].tensor if name in held else None
                state = torch.tensor([own is not None and own.grad is not None], device=self._me.device).long()
                dist.all_reduce(state, group=self._me.group(kind))
                if int(state):
                    like = self._stages.like[name] if own is None else own
                    grad = like.grad if like.grad is not None else torch.zeros_like(like, device=self._me.device)
                    dist.all_reduce(grad, group=self._me.group(kind))
                    if own is not None:
                        own.grad = grad


def _rows(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]
    if not all(isinstance(each, Tensor) and each.ndim for each in values) or len({len(each) for each in values}) != 1:
        found = [list(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values]
        raise UsageError(f"A batch is a tensor, or a tuple or dict of tensors with equal numbers of rows, not {found}.")
    return len(next(iter(values)))
