"""Running a causal language model without its logits, and learning what it would have done to them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.layers.chunked_head import Squash
from raypar.nn.layers.linear import ColumnLinear
from raypar.nn.models.families import is_causal
from raypar.nn.models.transformers_plans import is_transformers_own, logits_are_elementwise
from raypar.nn.shards.inventory import is_fsdp
from raypar.rows.columns import is_a

_PROBES = (2.0**-20, -3.0, 0.5, 17.0, 2.0**30)  # The first shows a scale, and the last a cap.


def can_skip_head(model: Any) -> bool:
    """Whether the model's logits are a linear head's outputs, at most scaled and capped, which no hook is to see."""
    head = model.get_output_embeddings()
    if not ((is_causal(model) and is_transformers_own(model)) or logits_are_elementwise(model)) or head is None:
        return False
    linear = head.get_base_layer() if is_a(head, "peft.tuners.lora.layer", "Linear") else head
    has_hooks = len(model._forward_hooks) > is_fsdp(model) or head._forward_hooks or head._forward_pre_hooks
    has_hooks = has_hooks or any(module._backward_hooks or module._backward_pre_hooks for module in (model, head))
    is_plain = type(linear) is nn.Linear or (type(linear) is ColumnLinear and linear.gather)
    return is_plain and not has_hooks and "forward" not in vars(head)


class HeadProbe:
    """Stands in for the head's forward pass. It keeps the hidden states, and returns a few known numbers on the host."""

    def __init__(self) -> None:
        self.hidden: Tensor | None = None
        self._numbers = torch.tensor([[_PROBES]], dtype=torch.float64, device="cpu")

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return self._numbers.clone()

    def squash_of(self, logits: Tensor) -> Squash:
        """Work out what the model does to its head's outputs, from the logits that it has made of those numbers."""
        found = logits.flatten().tolist()
        scale = found[0] / _PROBES[0]
        squash = Squash(scale, None if math.isclose(found[-1], scale * _PROBES[-1], rel_tol=1e-4) else abs(found[-1]))
        expected = squash(self._numbers).flatten().tolist()
        if len(found) != len(expected) or not all(map(functools.partial(math.isclose, rel_tol=1e-5), found, expected)):
            raise UsageError("This model does more to its logits than scale and cap them. Give nn.pipeline a loss=.")
        return squash
