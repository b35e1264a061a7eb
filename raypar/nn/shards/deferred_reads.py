"""Putting off the reading of weights that a snapshot is about to overwrite.

A constructor may compute with them all the same, say to copy them into a reference model. So each is read after all, at
the first operation that needs its values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raypar.patches.torch_internals import DisableTorchFunction, pytree

# These read no values, though some return a view.
_WITHOUT_VALUES = frozenset(
    (
        *("__get__", "__set__", "__len__", "__hash__", "_has_compatible_shallow_copy_type", "detach", "narrow"),
        *("dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel", "size", "stride"),
        *("empty_like", "zeros_like", "new_empty", "new_zeros", "register_hook", "requires_grad_"),
    )
)
_MAY_COPY = ("to", "contiguous", "float")

_deferring: list[DeferredReads] = []


class DeferredReads(TorchFunctionMode):
    """Holds the reads that have been put off, and runs each as soon as an operation needs its tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[torch.UntypedStorage, Callable[[], None]] = {}

    def read_all_but(self, overwritten: Iterable[Tensor]) -> None:
        """Run the remaining reads, except for tensors that a snapshot will overwrite."""
        for storage in self._among(list(overwritten)):
            del self.reads[storage]
        self._read(list(self.reads))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name not in _WITHOUT_VALUES and (needed := self._among((args, kwargs))):
            if name in _MAY_COPY and (result := func(*args, **kwargs)) is args[0]:
                return result
            self._read(needed)
        return func(*args, **kwargs)

    def _among(self, values: Any) -> set[torch.UntypedStorage]:
        leaves = pytree.tree_leaves(values) if self.reads else ()
        dense = (leaf for leaf in leaves if type(leaf) in (Tensor, nn.Parameter) and leaf.layout is torch.strided)
        return {tensor.untyped_storage() for tensor in dense} & self.reads.keys()

    def _read(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            self.reads.pop(storage)()


@contextlib.contextmanager
def deferring() -> Iterator[DeferredReads]:
    """In this block, `read_into` puts reads off."""
    _deferring.append(unread := DeferredReads())
    try:
        with unread:
            yield unread
    finally:
        _deferring.pop()


def read_into(tensor: Tensor, read: Callable[[], None]) -> None:
    """Call `read`, which fills `tensor`: now, unless that is being put off."""
    if _deferring and type(tensor) is nn.Parameter:  # FSDP's DTensor has no storage of its own.
        with DisableTorchFunction():
            _deferring[-1].reads[tensor.untyped_storage()] = read
    else:
        read()
