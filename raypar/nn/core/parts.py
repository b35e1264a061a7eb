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


def register(module: nn.Module, axis: str) -> None:
    _modules[module] = axis


def axes_of(value: Any) -> set[str]:
    """The axes over which anything in `value` is cut: a module, a weight, its gradient, or a container of those."""
    if not _modules:
        return set()
    given = {_memory(each) for each in _tensors(value)} - {None}
    return {axis for module, axis in list(_modules.items()) if given.intersection(map(_memory, _parts(module, axis)))}


def _parts(module: nn.Module, axis: str) -> Iterator[Tensor]:
    own = [getattr(module, name) for name in shards_of(module)] if axis == "tp" else module.parameters()
    for parameter in own:
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad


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
