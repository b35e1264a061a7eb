"""The tensors in the `state_dict()` of a model that is cut over ranks. They know that they are only parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from raypar.errors import UsageError

SAVE_REMEDY = (
    "Call raypar.nn.save or raypar.nn.export on every rank. To store this rank's part on purpose, take it from "
    "raypar.nn.local_state_dict."
)


class Part(Tensor):
    """It computes as a plain tensor does, but cannot be pickled. Its copies, of any type or device, are parts too."""

    axis: str  # Along which other ranks hold the rest.

    @classmethod
    def of(cls, tensor: Tensor, axis: str) -> Self:
        part = tensor.as_subclass(cls)
        part.axis = axis
        return part

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            given = pytree.tree_leaves((args, kwargs))
            part = next((each for each in given if isinstance(each, Part)), None)
            is_new = type(result) is Tensor and not any(result is each for each in given)
            is_copy = is_new and part is not None and result.numel() == part.numel() and result.layout is torch.strided
            return cls.of(result, part.axis) if is_copy and part is not None else result

    def plain(self) -> Tensor:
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
    return (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Part))


def without_parts(state: Any) -> Any:
    """The same containers, with plain tensors on the parts' memory."""
    if next(parts_in(state), None) is None:
        return state
    plain = pytree.tree_map_only(Part, Part.plain, state)
    if hasattr(state, "_metadata"):
        plain._metadata = state._metadata
    return plain
