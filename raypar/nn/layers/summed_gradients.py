"""Modules that stay whole but work on sharded activations, so that each tp rank has only a term of their gradients."""

from __future__ import annotations

from typing import Any

from torch import nn

from raypar.nn.collectives import mappings
from raypar.nn.shards.info import rank_of, update_info
from raypar.rank.context import Rank
from raypar.rank.state import current

_IS_HOOKED = "_has_gradient_summed"  # An attribute of a parameter. A copy has neither that nor the hook.


def with_gradients_summed(module: nn.Module, me: Rank | None = None) -> nn.Module:
    """Have the gradients of a whole module summed over tp. This is the plan style "shared"."""
    update_info(module, rank=me or current())
    module.register_forward_pre_hook(_sum_gradients)
    return module


def has_gradients_summed(module: nn.Module) -> bool:
    return _sum_gradients in module._forward_pre_hooks.values()


def _sum_gradients(module: Any, args: Any) -> None:
    """Hook each parameter at its first use. Loading and FSDP replace them after the plan is applied."""
    me = rank_of(module)
    for parameter in module.parameters():
        if mappings.is_tracked(parameter) and not vars(parameter).get(_IS_HOOKED):
            vars(parameter)[_IS_HOOKED] = True
            parameter.register_hook(lambda grad: mappings.summed(grad, me.group("tp")))
