"""transformers' experts, whose weights are stacked in a few tensors, shared out over ep and each cut over etp."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.layout.shares import share_bounds, share_sizes
from raypar.nn.checks import guards
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.experts import combine_rows, dispatch_as, expert_bounds
from raypar.nn.shards.info import mark_shard, rank_of, update_info
from raypar.nn.shards.spans import Shard, spans_for
from raypar.rank.modes import as_autocast_would
from raypar.rank.state import current

_NAMES = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}


def can_shard(experts: Any) -> bool:
    """Whether `StackedExperts` can take a module's place.

    Whether it computes what transformers' common interface for experts describes, and no more.
    """
    return (
        hasattr(experts, "is_concatenated")
        and not experts.has_post_expert_norm
        and set(experts.state_dict()) <= _NAMES
        and len(experts.down_proj) == len(experts.gate_up_proj if experts.has_gate else experts.up_proj)
        and len(experts.down_proj) == experts.num_experts
        and min(experts.down_proj.shape[1:]) >= current().size("etp")
    )


class StackedExperts(nn.Module):
    """This rank's share of one layer's experts.

    Made from the whole module, and keeps its names. Its tokens and its output are the same on all tp ranks.
    """

    _weightless: Any

    def __init__(self, whole: Any) -> None:
        super().__init__()
        me = current()
        update_info(self, rank=me, holds_experts=True)
        self.num_experts: int = whole.num_experts
        self._up = "gate_up_proj" if whole.has_gate else "up_proj"
        self.is_transposed: bool = whole.is_transposed
        outputs, inputs = (2, 1) if self.is_transposed else (1, 2)
        size, width = whole.down_proj.size(outputs), whole.down_proj.size(inputs)
        etp = me.size("etp")
        is_interleaved = whole.has_gate and not whole.is_concatenated
        parts = [width] * (2 if whole.has_gate and whole.is_concatenated else 1)
        up = spans_for(parts, width, 2 if is_interleaved else 1, etp)
        cuts = {
            self._up: (outputs, up),
            f"{self._up}_bias": (1, up),
            "down_proj": (inputs, spans_for([width], width, 1, etp)),
            "down_proj_bias": (1, spans_for([size], size, 1, etp)),  # Each etp rank adds a part of it to the sum.
        }
        own = expert_bounds(self.num_experts, me)[me.coords.ep]
        for name, parameter in whole.named_parameters():
            shard = Shard(tuple(parameter.shape), *cuts[name], me.coords.etp, experts=own)
            mark_shard(self, name, shard)
            self.register_parameter(name, shard.cut(parameter))
        start, stop = share_bounds(size, etp)[me.coords.etp]
        self._around_bias = start, size - stop
        weightless = copy.copy(whole)
        weightless._parameters = {}
        vars(self)["_weightless"] = weightless  # For its activation. It is no child.
        self._is_over_tp = me.layout.groups("etp") == me.layout.groups("tp")
        for axis in ("tp", "ep"):
            me.group(axis)  # torch.compile finds only a group that has been made.
        self.train(whole.training)
        self._protect()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._protect()  # A copy is a shard too.

    def _protect(self) -> None:
        guards.protect(self, "etp" if rank_of(self).size("etp") > 1 else "ep")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        me = rank_of(self)
        tp = me.group("tp")
        given = (tensor.flatten(0, -2) for tensor in (hidden_states, top_k_index, top_k_weights))
        if self._is_over_tp:
            output = mappings.reduce_from_tp_region(
                self._partial(*(mappings.copy_to_tp_region(tensor, tp) for tensor in given)), tp
            )
        else:
            # The tp ranks take a share of their tokens each, and then the etp ranks pool their shares.
            etp = me.group("etp")
            by_tp = share_sizes(hidden_states.shape[:-1].numel(), me.size("tp"))
            by_etp = host.all_sizes(by_tp[me.coords.tp], me, "etp")
            pooled = (
                mappings.gather(mappings.split(tensor, 0, by_tp, tp), 0, by_etp, etp, losses_add=True)
                for tensor in given
            )
            own = mappings.split(mappings.reduce_from_tp_region(self._partial(*pooled), etp), 0, by_etp, etp)
            output = mappings.gather(own, 0, by_tp, tp)
        return output.view(hidden_states.shape).to(hidden_states.dtype)

    def _partial(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """This etp rank's term of each token's output."""
        dispatched = dispatch_as(rank_of(self), tokens, choices, self.num_experts, is_trusted=True)
        counts = host.upload(dispatched.counts, tokens.device)
        activate = self._weightless._apply_gate if self._weightless.has_gate else self._weightless.act_fn
        hidden = activate(self._linear(self._up, dispatched.rows, counts))
        return combine_rows(self._linear("down_proj", hidden, counts), dispatched, weights)

    def _linear(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        """Put each row through its expert's layer of this name."""
        stack = getattr(self, name)
        output = _grouped_product(rows, stack if self.is_transposed else stack.mT, counts)
        if (bias := getattr(self, f"{name}_bias", None)) is None:
            return output
        bias = functional.pad(bias, self._around_bias) if name == "down_proj" else bias
        # Wide, since the backward pass adds up its gradient row by row.
        wide = bias.to(torch.promote_types(bias.dtype, torch.float32))
        return output + wide.repeat_interleave(counts, 0, output_size=len(rows)).to(output.dtype)


def _grouped_product(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Multiply each run of `counts[i]` rows by `matrices[i]`, in one operation."""
    if matrices.dtype is torch.float64:  # torch has no grouped product of that type.
        parts = zip(rows.split_with_sizes(counts.tolist()), matrices.unbind(), strict=True)
        return torch.cat([part @ matrix for part, matrix in parts])
    rows, matrices = as_autocast_would(rows, matrices)
    _, inputs, outputs = matrices.shape
    # Each row of each operand must start at a multiple of 16 bytes, which an uneven share's may not.
    more_inputs, more_outputs = (-size % (16 // matrices.itemsize) for size in (inputs, outputs))
    if more_inputs or more_outputs:
        rows, matrices = (
            functional.pad(rows, (0, more_inputs)),
            functional.pad(matrices, (0, more_outputs, 0, more_inputs)),
        )
    product = functional.grouped_mm(rows.contiguous(), matrices, offs=counts.cumsum(0, dtype=torch.int32))
    return product[:, :outputs] if more_outputs else product
