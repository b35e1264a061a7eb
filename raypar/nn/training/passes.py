"""One stage's forward and backward passes over some microbatches, and the messages between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypar.nn.core.relay import Arrival, Relay
from raypar.nn.models.stages import Stages
from raypar.nn.training.balancing import Balance
from raypar.nn.training.microbatches import Microbatch
from raypar.nn.training.objectives import Plain
from raypar.nn.training.schedule import Pass, Step, steps

Conclude = Callable[[Any, Microbatch], Any]


class Passes:
    """`conclude` turns the model's result into what the backward pass starts from. There is one if gradients are on."""

    def __init__(
        self,
        stages: Stages,
        objective: Plain,
        microbatches: Sequence[Microbatch],
        conclude: Conclude,
        balance: Balance | None = None,
    ) -> None:
        me = stages.me
        self._backward = torch.is_grad_enabled()
        self.plan = steps(me.coords.pp, me._geometry.pp, len(stages.chunks), len(microbatches), self._backward)
        self._stages = stages
        self._objective = objective
        self._microbatches = microbatches
        self._conclude = conclude
        self._balance = balance
        self._relay = Relay(me)
        self._arrivals: dict[Pass, Arrival] = {}
        # These are keyed by chunk and microbatch, and kept until their last use.
        self._inputs: dict[tuple[int, int], Tensor] = {}
        self._outputs: dict[tuple[int, int], Any] = {}
        self._auxiliary: dict[tuple[int, int], list[Tensor]] = {}

    def run(self, plan: Sequence[Step], seed: Tensor | None = None) -> None:
        """Take these steps of the plan. `seed` is the gradient of what `conclude` returned, unless that is a loss."""
        with self._objective.prepared():
            for step in plan:
                self._take(step, seed)

    def finish(self) -> None:
        self._relay.finish()

    def _take(self, step: Step, seed: Tensor | None) -> None:
        action, each = step
        key = each.chunk, each.microbatch
        match action, each.forward:
            case "receive", True:
                self._arrivals[each] = self._relay.receive_activation()
            case "run", True:
                self._outputs[key] = self._forward(key, self._arrivals.pop(each).take() if each.chunk else None)
            case "send", True:
                self._relay.send_activation(self._outputs[key] if self._backward else self._outputs.pop(key))
            case "receive", False if self._outputs[key].requires_grad:
                self._arrivals[each] = self._relay.receive_gradient(self._outputs[key])
            case "run", False:
                if (output := self._outputs.pop(key)).requires_grad:
                    grad = self._arrivals.pop(each).take() if each in self._arrivals else seed
                    terms = self._auxiliary.pop(key, [])
                    torch.autograd.backward([output, *terms], [grad, *map(torch.ones_like, terms)])
            case "send", False if key in self._inputs:
                self._relay.send_gradient(self._inputs.pop(key))

    def _forward(self, key: tuple[int, int], entry: Tensor | None) -> Any:
        chunk, microbatch = key[0], self._microbatches[key[1]]
        if entry is not None and entry.requires_grad and self._backward:
            self._inputs[key] = entry
            entry = entry.clone()  # A layer may work in place, which a leaf does not allow.
        forward = partial(self._stages.run, chunk, entry, partial(self._objective.forward, microbatch, entry))
        if self._balance is None or microbatch.is_filler:
            output = forward()
        else:
            with self._balance.watching(microbatch) as self._auxiliary[key]:
                output = forward()
        if chunk < self._stages.count - 1:
            return output
        return output[0].sum() * 0 if microbatch.is_filler else self._conclude(output, microbatch)
