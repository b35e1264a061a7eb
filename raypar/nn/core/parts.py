"""Which tensors of this process are only a part of a model. They are plain tensors, and cannot say so themselves."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.core.shards import shards_of

# By module, the axis along which other ranks hold the rest.
_modules: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]] = weakref.WeakKeyDictionary()


def register(module: nn.Module, axis: str) -> None:
    _modules[module] = axis


def register_state(optimizer: torch.optim.Optimizer, axes: set[str]) -> None:
    _optimizers[optimizer] = axes


def axes_of(value: Any) -> set[str]:
    """The axes over which anything in `value` is cut: a module, a weight, its gradient or state, or a container."""
    given = _memories(value)
    by_state = (axes for each, axes in list(_optimizers.items()) if given & _memories(list(each.state.values())))
    return set(modules_of(value).values()).union(*by_state)


def modules_of(value: Any) -> dict[nn.Module, str]:
    """The modules whose parts are in `value`, each with its axis."""
    given = _memories(value)
    return {module: axis for module, axis in list(_modules.items()) if given & _memories(list(_parts(module, axis)))}


def _parts(module: nn.Module, axis: str) -> Iterator[Tensor]:
    own = [getattr(module, name) for name in shards_of(module)] if axis == "tp" else module.parameters()
    for parameter in own:
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad


def _memories(value: Any) -> set[int | None]:
    with torch._C.DisableTorchFunction():  # This needs no values, so weights that are `unread` may stay so.
        return {_memory(each) for each in _tensors(value)} - {None}


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in torch.utils._pytree.tree_leaves(value):
        if isinstance(leaf, nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, Tensor):
            yield leaf


def _memory(tensor: Tensor) -> int | None:
    """`state_dict()` makes other tensors on the same memory."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)  # FSDP's DTensor.
    return local.untyped_storage()._cdata if local.layout is torch.strided else None
