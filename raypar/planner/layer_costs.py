"""What one sequence costs in each part of a sharded model, from a dry run of one layer of each kind."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.patches.torch_internals import pytree
from raypar.planner.attention import GpuAttention
from raypar.planner.dry_run import TOKENS, DryRun
from raypar.planner.fake_rank import EchoGroups
from raypar.rank.context import Rank


@dataclass
class LayerCost:
    """The cost of a layer, or of all that comes before or after the layers. Sizes are in bytes."""

    kept: float = 0.0  # From the forward pass until the backward one.
    output: float = 0.0
    routed: float = 0.0  # To experts.
    operations: float = 0.0
    sent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # By axis.


@dataclass
class ModelCosts:
    """The costs of all parts of a model, for one sequence."""

    layers: Sequence[LayerCost]
    before: LayerCost = field(default_factory=LayerCost)
    after: LayerCost = field(default_factory=LayerCost)
    head_peak: float = 0.0  # The most that the head and the loss add to what is kept.
    layer_peak: float = 0.0  # The same for the layer that is running.


class CostProfiler:
    """Runs the model once, and puts memory, arithmetic and traffic down to the part that is running."""

    def __init__(self, layers: Sequence[nn.Module], experts: Sequence[nn.Module], dry: DryRun) -> None:
        kinds: dict[Hashable, LayerCost] = {}
        self._profile = ModelCosts([kinds.setdefault(_kind(layer), LayerCost()) for layer in layers])
        self._layers = layers
        self._experts = experts
        self._dry = dry
        self._part = self._profile.before  # The one that is running.
        self._operations = dry.operations
        self._has_run: list[int] = []
        self._output: Any = None  # Of the latest layer.
        self._input: list[Tensor] = []  # Of the first layer.
        self._start = self._kept = dry.live  # Before the forward pass, and after its latest layer.

    def run(self, model: Any, me: Rank, groups: EchoGroups, train: bool) -> ModelCosts:
        profile, dry = self._profile, self._dry
        objective = objective_for(model, me)
        ids = torch.ones(1, TOKENS * dry.shares * me.geometry.cp, dtype=torch.int64, device="cpu")
        microbatch = objective.place({"input_ids": ids, "shift_labels": ids})
        if isinstance(objective, CausalLMObjective) and train:
            objective.scores_tokens = True
            objective.chunk_logits = int(objective.chunk_logits / dry.scale)  # So that a chunk has as many classes.
        # The engine has an attention of its own, which a fused kernel always takes.
        attention = GpuAttention() if train else contextlib.nullcontext()
        with self._watching(groups), objective.prepared(), torch.set_grad_enabled(train), attention, dry:
            dry.peak = dry.live
            result = objective.forward(microbatch)
            self._output = None
            if not train:
                self._switch(profile.after)
                profile.head_peak = profile.layer_peak = max(profile.layer_peak, dry.peak - self._start)
                return profile
            loss = (
                objective.loss(result, microbatch)[0] if isinstance(objective, CausalLMObjective) else result[0].sum()
            )
            del result
            loss.backward(inputs=self._input)  # Through every layer, but with no gradients of weights.
            self._switch(profile.before)
        profile.layer_peak = dry.peak - self._kept
        return profile

    @contextlib.contextmanager
    def _watching(self, groups: EchoGroups) -> Iterator[None]:
        def on_send(axis: str, tensor: Tensor, times: float) -> None:
            self._part.sent[axis] += times * self._dry.size_of(tensor)

        def on_experts(module: nn.Module, args: Any) -> None:
            self._part.routed += self._dry.size_of(args[0]) * args[1].size(-1) if len(args) > 1 else 0

        groups.on_send = on_send
        with contextlib.ExitStack() as stack:
            for number, layer in enumerate(self._layers):
                layer.forward = partial(self._forward, number, layer.forward)
                stack.callback(delattr, layer, "forward")
            for expert in self._experts:
                stack.enter_context(expert.register_forward_pre_hook(on_experts))
            yield

    def _forward(self, number: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a layer, unless one of its kind has run. Then it passes the latest output on."""
        profile, dry = self._profile, self._dry
        cost = profile.layers[number]
        if not any(profile.layers[earlier] is cost for earlier in self._has_run):
            if not self._has_run:
                profile.before.kept = dry.live - self._start
                self._input.append(given := _first_tensor((args, kwargs)))
                if given.requires_grad:
                    given.register_hook(lambda gradient: self._switch(profile.before))
            self._has_run.append(number)
            self._switch(cost)
            entered = dry.live
            self._output = forward(*args, **kwargs)
            cost.kept = dry.live - entered
            cost.output = dry.size_of(output := _first_tensor(self._output))
            if output.requires_grad:
                output.register_hook(lambda gradient: self._begin_backward(cost))
            self._switch(profile.after)
            profile.layer_peak = dry.peak - self._start
            self._kept = dry.live
        return self._output

    def _begin_backward(self, cost: LayerCost) -> None:
        if self._part is self._profile.after:
            self._profile.head_peak = self._dry.peak - self._kept
            self._dry.peak = self._dry.live
        self._switch(cost)

    def _switch(self, part: LayerCost) -> None:
        self._part.operations += self._dry.operations - self._operations
        self._operations = self._dry.operations
        self._part = part


def _kind(layer: nn.Module) -> Hashable:
    return type(layer), *((name, parameter.shape) for name, parameter in layer.named_parameters())


def _first_tensor(values: Any) -> Tensor:
    return next(leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
