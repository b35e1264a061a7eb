"""The tensors in the `state_dict()` of a model that is cut over ranks. They know that they are only parts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from raypar.errors import UsageError
from raypar.patches.torch_internals import DisableTorchFunctionSubclass, pytree

SAVE_REMEDY = (
    "Call raypar.nn.save or raypar.nn.export on every rank. To store this rank's part on purpose, take it from "
    "raypar.nn.local_state_dict."
)


class Part(Tensor):
    """A tensor that is one rank's part of a weight.

    It computes as a plain tensor does, but cannot be pickled or become an array. Its copies are parts too.
    """

    axis: str  # Along which other ranks hold the rest.
    elements: int  # Of the part itself. A stack of several has a multiple.

    @classmethod
    def of(cls, tensor: Tensor, axis: str, elements: int = 0) -> Self:
        """Return a tensor as a part, on the same memory."""
        part = tensor.as_subclass(cls)
        part.axis, part.elements = axis, elements or tensor.numel()
        return part

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A caller that has been sent a part has none of the guards of the ranks.
        is_for_file = func is Tensor.data_ptr and sys._getframe(1).f_globals["__name__"].startswith("safetensors")
        if is_for_file or func in (Tensor.numpy, Tensor.__array__):
            args[0].__reduce_ex__(0)
        with DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            given = pytree.tree_leaves((args, kwargs))
            part = next((argument for argument in given if isinstance(argument, Part)), None)
            is_new = type(result) is Tensor and not any(result is argument for argument in given)
            if not is_new or part is None or result.layout is not torch.strided:
                return result
            is_copy = result.numel() % max(1, part.elements) == 0 and result.numel() >= part.elements
            return cls.of(result, part.axis, part.elements) if is_copy else result

    def plain(self) -> Tensor:
        """Return the same memory as an ordinary tensor."""
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError(f"This tensor is one rank's part of a model that is cut over {self.axis}. {SAVE_REMEDY}")

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Part({self.plain()})"


def parts_in(value: Any) -> Iterator[Part]:
    """Find the parts in nested containers."""
    return (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Part))


def without_parts(state: Any) -> Any:
    """The same containers, with plain tensors on the parts' memory."""
    if next(parts_in(state), None) is None:
        return state
    plain = pytree.tree_map_only(Part, Part.plain, state)
    if hasattr(state, "_metadata"):
        plain._metadata = state._metadata
    return plain
