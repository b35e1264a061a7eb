"""Modules that stay whole but work on sharded activations, so that each tp rank has only a term of their gradients."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn

from raypar.nn.collectives import mappings
from raypar.nn.shards.info import info_of, update_info
from raypar.rank.context import Rank
from raypar.rank.state import current


def with_gradients_summed(module: nn.Module, me: Rank | None = None) -> nn.Module:
    """Have the gradients of a whole module summed over tp. This is the plan style "shared"."""
    me = me or current()
    me.group("tp")  # torch.compile finds only a group that has been made.
    if not has_gradients_summed(module):
        # torch.compile knows any other callable than a method by its identity, and so would compile each layer anew.
        vars(module).update(_inner_forward=module.forward, forward=MethodType(_forward, module))
    update_info(module, rank=me, sums_gradients=True)
    return module


def has_gradients_summed(module: nn.Module) -> bool:
    return info_of(module).sums_gradients


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module on views of its parameters, whose gradients are summed on their way to them."""
    info, forward = info_of(module), module._inner_forward
    if not info.sums_gradients or info.rank is None:
        return forward(*args, **kwargs)
    slots: list[tuple[Any, str, Any]] = [
        (owner._parameters, name, parameter)
        for owner in _without_summed_children(module)
        for name, parameter in owner._parameters.items()
        if parameter is not None
    ]
    try:
        for table, name, parameter in slots:
            table[name] = mappings.copy_to_tp_region(parameter, info.rank.group("tp"))
        return forward(*args, **kwargs)
    finally:
        for table, name, parameter in slots:
            table[name] = parameter


def _without_summed_children(module: nn.Module) -> list[nn.Module]:
    """Return a module and all within it, but for those that sum their own gradients."""
    children = [child for child in module.children() if not has_gradients_summed(child)]
    return [module] + [inner for child in children for inner in _without_summed_children(child)]
