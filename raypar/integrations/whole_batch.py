"""Calling a model on a whole batch, and getting one process's outputs on every rank, whatever the layout.

Each replica runs its rows through its stages, and the outputs are joined. Every rank then works out the same loss, so the
step's gradient is the mean of the ranks' over dp and cp.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import share_sizes
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.collectives.value_digest import digest_of
from raypar.nn.layers.batch_norm import BatchNormOverGroup
from raypar.nn.models.stages import stages_of
from raypar.nn.models.trial_model import tensors_in
from raypar.nn.shards.info import rank_of
from raypar.nn.training.causal_lm import CausalLMObjective, objective_for
from raypar.nn.training.late_backward import run_forward, with_backward
from raypar.nn.training.microbatches import Microbatch, cut, rows_of
from raypar.nn.training.objectives import Objective, no_loss
from raypar.nn.training.passes import ObjectivePasses
from raypar.nn.training.router_loss import RouterLoss
from raypar.nn.training.sequences import no_context_parallel
from raypar.patches.torch_internals import pytree
from raypar.rank.context import Rank

TRIED_ROWS = 3
MICROBATCHES_PER_STAGE = 4  # The stages are then idle for under a fifth of the time, if there are rows enough.


class PartOutputs(NamedTuple):
    """What a part of a batch gives."""

    by_row: Any  # Tensors with a row for each of the part's, in any containers.
    total: Tensor | None = None  # The sum of its losses,
    terms: Tensor | float = 0  # and their number.


class BatchOutputs(NamedTuple):
    """The same for the whole batch."""

    by_row: Any
    total: Tensor | None
    terms: Tensor
    balance: Tensor | None  # The routers' load-balancing loss, without its coefficient.


class WholeBatch:
    """Runs one model on the batches that all ranks are given alike."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.me = rank_of(model)
        self.objective: Objective = objective_for(model, self.me)
        if self.me.size("cp") > 1 and not isinstance(self.objective, CausalLMObjective):
            raise no_context_parallel(f"a {type(model).__name__} is no causal language model of transformers'")
        self._tried: set[frozenset[str]] = set()
        self.stages = stages_of(self.objective.model)

    def run(
        self,
        batch: Mapping[str, Any],
        outputs_of: Callable[[Any, Microbatch], PartOutputs],
        balances: bool = False,
        shares: bool = True,
    ) -> BatchOutputs:
        """Run the model. `outputs_of` picks what is wanted of its result, on the last stage.

        Without `shares`, all rows go to the first replica.
        """
        me, objective = self.me, self.objective
        _require_same(batch, me)
        sizes = share_sizes(rows_of(batch), me.size("dp")) if shares else [rows_of(batch), *[0] * (me.size("dp") - 1)]
        counts = sizes[me.coords.dp] > 0
        # A replica with no rows runs the first one's, for the shapes, and that counts for nothing.
        own = cut(batch, me.size("dp") if shares else 1)[me.coords.dp if counts else 0]
        overlaps = me.size("pp") > 1 and isinstance(objective, CausalLMObjective)
        pieces = min(rows_of(own), MICROBATCHES_PER_STAGE * me.size("pp")) if overlaps else 1
        microbatches = objective.place_all(cut(own, pieces))
        parts: list[list[Tensor]] = []  # By microbatch: the sum of its losses, their number, and its other tensors.
        forms: list[Any] = [None]  # The containers with empty tensors in them, and whether there is a loss.

        def conclude(result: Any, microbatch: Microbatch) -> Tensor:
            if microbatch.is_filler:
                return no_loss(result)
            by_row, total, count = outputs_of(result, microbatch)
            leaves, tree = pytree.tree_flatten(by_row)
            loss = torch.zeros((), device=me.device) if total is None else total
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            parts.append([loss[None], torch.as_tensor(count, dtype=torch.float64, device=me.device)[None], *tensors])
            empty = [torch.empty(0, device="cpu") if isinstance(leaf, Tensor) else None for leaf in leaves]
            forms[0] = pytree.tree_unflatten(empty, tree), total is not None
            return loss

        balance = RouterLoss(objective.model, me, in_one_round=True) if balances else None
        passes = ObjectivePasses(self.stages, objective, microbatches, conclude, balance)
        has_norms = len(sizes) > 1 and not isinstance(objective, CausalLMObjective)
        with BatchNormOverGroup(me.group("dp"), counts) if has_norms else contextlib.nullcontext():
            run_forward(passes, self.model)
        joined = [_joined([tensor.detach() for tensor in same]) for same in zip(*parts, strict=True)]
        (form, has_loss), joined = _from_last_stage(forms[0], joined, me)

        def seed(grads: Sequence[Tensor | None]) -> None:
            passes.seeds = dict(enumerate(_seeds(parts, grads)))
            parts.clear()
            if balance is not None and balance.slopes is not None:
                factor = 0 if grads[-1] is None else grads[-1] * counts * me.size("dp", "cp")
                passes.auxiliary_gradient = balance.slopes * factor

        values = with_backward(
            [*joined, *([balance.settle(counts).float()] if balance else ())], passes, self.model, seed
        )
        auxiliary = values.pop() if balance else None
        summed = functools.partial(mappings.summed, group=device_group(me, "dp", "cp"))
        total = mappings.paired(values[0].sum() * counts, summed, summed) if has_loss else None
        whole = iter([_over_replicas(value, rows_of(own), sizes, me) for value in values[2:]])
        by_row = pytree.tree_map_only(Tensor, lambda _: next(whole), form)
        return BatchOutputs(by_row, total, summed(values[1].detach().sum() * counts), auxiliary)

    @torch.no_grad()
    def require_rows_apart(
        self, batch: Mapping[str, Any], outputs_of: Callable[[Any, Microbatch], PartOutputs]
    ) -> None:
        """Raise unless a few rows give the same on one replica as on several. Each kind of batch is tried once."""
        if self.me.size("dp") == 1 or rows_of(batch) == 1 or (form := frozenset(batch)) in self._tried:
            return
        sample = cut(batch, max(1, rows_of(batch) // TRIED_ROWS))[0]
        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            together, apart = (self.run(sample, outputs_of, shares=shares) for shares in (False, True))
        finally:
            for module, mode in modes.items():
                module.training = mode
        is_narrow = torch.is_autocast_enabled(self.me.device.type) or any(
            weight.itemsize < 4 for weight in self.model.parameters()
        )
        for first, second in zip(tensors_in(together), tensors_in(apart), strict=True):
            first, second = (tensor.float().nan_to_num(0, 0, 0) for tensor in (first, second))
            if first.shape != second.shape or (first - second).norm() > (0.1 if is_narrow else 0.01) * first.norm():
                raise UsageError(
                    f"A {type(self.objective.model).__name__} gives other results on a part of a batch than on the whole, "
                    "as a contrastive loss does, so it cannot be shared over dp. Have it return each row's features, and "
                    "compare the rows in compute_loss, which sees them all."
                )
        self._tried.add(form)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _seeds(parts: list[list[Tensor]], grads: Sequence[Tensor | None]) -> list[list[tuple[Tensor, Tensor]]]:
    """Pair each microbatch's tensors with their rows of the joined tensors' gradients."""
    seeds: list[list[tuple[Tensor, Tensor]]] = [[] for _ in parts]
    for tensors, grad in zip(zip(*parts, strict=True), grads, strict=False):
        if grad is not None:
            rows = grad.split([len(tensor) for tensor in tensors]) if len(parts) > 1 else [grad]
            for own, pair in zip(seeds, zip(tensors, rows, strict=True), strict=True):
                own.append(pair)
    return seeds


def _require_same(batch: Mapping[str, Any], me: Rank) -> None:
    digests = mappings.all_objects(digest_of(dict(batch)), me.host_group())
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise UsageError(
            f"Rank {others[0]} calls the model on another batch than rank 0. Under raypar's Trainer all ranks have the "
            "whole batch, and raypar shares it out. Pass a DataLoader of your own through self.accelerator.prepare, and "
            "in compute_loss draw from raypar.current().generator('tp', 'cp', 'dp', 'pp')."
        )


def _from_last_stage(form: Any, tensors: list[Tensor], me: Rank) -> tuple[Any, list[Tensor]]:
    if me.size("pp") == 1:
        return form, tensors
    last = me.size("pp") - 1
    told: list[Any] = [form, [(tensor.shape, tensor.dtype) for tensor in tensors]]
    dist.broadcast_object_list(told, group=me.host_group("pp"), group_src=last)
    tensors = [tensor.contiguous() for tensor in tensors] or [
        torch.empty(shape, dtype=dtype, device=me.device) for shape, dtype in told[1]
    ]
    for tensor in tensors:
        dist.broadcast(tensor, group=me.group("pp"), group_src=last)
    return told[0], tensors


def _over_replicas(value: Tensor, rows: int, sizes: list[int], me: Rank) -> Tensor:
    if len(sizes) == 1:
        return value
    if value.shape[:1] != (rows,):
        raise UsageError(
            f"The model returns a tensor of shape {list(value.shape)} for {rows} rows, which cannot be joined over dp. "
            "Have it return only its loss and tensors with a row for each sample."
        )
    return mappings.gather(value[: sizes[me.coords.dp]], 0, sizes, me.group("dp"), losses_add=True)
