"""One stage's forward and backward passes over some microbatches, and the messages between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypar.nn.collectives.pipeline_p2p import Activations, Arrival, PipelineP2P
from raypar.nn.models.stages import Stages
from raypar.nn.training.microbatches import Microbatch
from raypar.nn.training.objectives import Objective
from raypar.nn.training.router_loss import RouterLoss
from raypar.nn.training.schedule import Pass, ScheduleStep, steps
from raypar.patches import torch_internals

Conclude = Callable[[Any, Microbatch], Any]
# Takes a chunk's number, a microbatch's, and the last stage's output if there is one. Returns the chunk's output.
RunChunk = Callable[[int, int, Activations | None], Any]


class Passes:
    """Follows a stage's schedule. There are backward passes if gradients are on."""

    def __init__(self, stages: Stages, microbatches: int, run_chunk: RunChunk) -> None:
        me = stages.me
        self._backward = torch.is_grad_enabled()
        self.plan = steps(me.coords.pp, me.size("pp"), len(stages.chunks), microbatches, self._backward)
        # These are keyed by chunk and microbatch, and kept until their last use.
        self.outputs: dict[tuple[int, int], Any] = {}
        self._inputs: dict[tuple[int, int], Activations] = {}
        self._auxiliary: dict[tuple[int, int], list[Tensor]] = {}  # Further losses that a chunk has made.
        self.auxiliary_gradient: Tensor | None = None  # Of each of those, unless it is 1.
        # By microbatch, tensors of the last chunk with their gradients. They take the place of its output, as a loss.
        self.seeds: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._run_chunk = run_chunk
        self._relay = PipelineP2P(me)
        self._arrivals: dict[Pass, Arrival] = {}

    def run(self, plan: Sequence[ScheduleStep]) -> None:
        """Take these steps of the plan."""
        for step in plan:
            self._take(step)

    def finish(self) -> None:
        """Wait until all sends have ended."""
        self._relay.finish()

    def _take(self, step: ScheduleStep) -> None:
        action, of = step
        key = of.chunk, of.microbatch
        match action, of.forward:
            case "receive", True:
                self._arrivals[of] = self._relay.receive_activations()
            case "run", True:
                earlier = self._arrivals.pop(of).take() if of.chunk else None
                if earlier is not None and self._backward:
                    self._inputs[key] = earlier
                self.outputs[key] = self._run_chunk(*key, earlier)
            case "send", True:
                self._relay.send_activations(self.outputs[key] if self._backward else self.outputs.pop(key))
            case "receive", False:
                self._arrivals[of] = self._relay.receive_gradients(self.outputs[key])
            case "run", False:
                output, terms = self.outputs.pop(key), self._auxiliary.pop(key, [])
                pairs: list[tuple[Tensor, Any]]
                if of in self._arrivals:
                    pairs = list(zip(output.tracked, self._arrivals.pop(of).take().tensors, strict=False))
                else:
                    pairs = [pair for pair in self.seeds.pop(of.microbatch, [(output, None)]) if pair[0].requires_grad]
                if pairs:
                    torch.autograd.backward(
                        *zip(*pairs, *((term, self.auxiliary_gradient) for term in terms), strict=True)
                    )
            case "send", False:
                self._relay.send_gradients(self._inputs.pop(key))


class ObjectivePasses(Passes):
    """Runs a model through its objective. `conclude` turns its result into what the backward pass starts from."""

    def __init__(
        self,
        stages: Stages,
        objective: Objective,
        microbatches: Sequence[Microbatch],
        conclude: Conclude,
        balance: RouterLoss | None = None,
    ) -> None:
        def run_chunk(chunk: int, number: int, earlier: Activations | None) -> Any:
            microbatch = microbatches[number]
            torch.clear_autocast_cache()  # Under FSDP, a gradient through an earlier pass's cast would come too late.
            with contextlib.ExitStack() as stack:
                if balance is not None and not microbatch.is_filler:
                    auxiliary[chunk, number] = stack.enter_context(balance.watching(objective.token_mask(microbatch)))
                output = stages.run(chunk, earlier, partial(objective.forward, microbatch))
            return output if chunk < stages.count - 1 else conclude(output, microbatch)

        super().__init__(stages, len(microbatches), run_chunk)
        self._objective = objective
        auxiliary = self._auxiliary  # A closure over `self` would keep the activations until a garbage collection.

    def run(self, plan: Sequence[ScheduleStep]) -> None:
        with self._objective.prepared(), torch_internals.side_effects_under_checkpointing():
            super().run(plan)
