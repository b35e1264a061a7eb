"""Running a model with no weights on a few tokens, and counting the memory that it would take on many."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.shards.inventory import slots_by_tensor
from raypar.patches.torch_internals import TorchDispatchMode, pytree

TOKENS = 47  # A prime, so that the sizes which depend on the number of tokens can be told from the others.
MOST_FOLDED = 64  # A size may be the tokens times a small number, such as that of the experts that each one chooses.


class DryRun(TorchDispatchMode):
    """A matrix is one zero, repeated. An operation on one gets only its result's shape worked out.

    All else truly runs, on the CPU. On the meta device, code that looks at values could not.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scale = 1.0  # The tokens to count for, over those that are run.
        self.shares = 1  # How many times `TOKENS` a rank's layers get.
        self.live = 0.0  # Bytes.
        self.peak = 0.0
        self.operations = 0.0  # Of floating point, in products with weights.
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else torch imports its compiler, which takes seconds.

    def furnish(self, model: nn.Module) -> None:
        """Replace the model's parameters, which are on the meta device."""
        for tensor, places in slots_by_tensor(model).items():
            if tensor.is_meta:
                values = self._weight_like(tensor) if tensor.ndim > 1 else torch.ones(tensor.shape, dtype=tensor.dtype)
                parameter = nn.Parameter(values, tensor.requires_grad)
                for _, module, name in places:
                    module._parameters[name] = parameter

    def size_of(self, tensor: Tensor) -> float:
        """Return a tensor's bytes, with the real number of tokens."""
        is_flattened = tensor.ndim == 1 and tensor._base is not None
        return tensor.nbytes * self._growth(tensor._base if is_flattened else tensor)  # type: ignore[arg-type]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        weights = [tensor for tensor in given if self._is_weight(tensor)]
        if "out" in kwargs and self._is_weight(kwargs["out"]):  # A weight's gradient, which is counted elsewhere.
            return kwargs["out"]
        if func.is_view or not weights or not func._schema.returns:
            result = func(*args, **kwargs)
        else:
            result = self._without_values(func, args, kwargs, weights, is_weight=len(weights) == len(given))
        known = {tensor.untyped_storage() for tensor in given}
        for returned in pytree.tree_leaves(result):
            if (
                isinstance(returned, Tensor)
                and not self._is_weight(returned)
                and returned.untyped_storage() not in known
            ):
                self._count(returned)
        return result

    def _without_values(self, func: Any, args: Any, kwargs: Any, weights: list[Tensor], is_weight: bool) -> Any:
        """Work out the shape of an operation's result on the meta device, and count its arithmetic."""
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), (args, kwargs)
        )
        shaped = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        if "mm" in func.__name__:
            inner = weights[-1].numel() / max(1, shaped.size(-1))
            self.operations += 2 * inner * shaped.numel() * self._growth(shaped)
        return pytree.tree_map_only(Tensor, self._weight_like if is_weight else _zeros_like, shaped)

    def _count(self, tensor: Tensor) -> None:
        """Add a new storage to the live bytes, until it is freed."""
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            size = storage.nbytes() * self._growth(tensor)
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, size).atexit = False

    def _release(self, size: float) -> None:
        self.live -= size

    def _growth(self, tensor: Tensor) -> float:
        """Return how many times larger a tensor is with the real number of tokens."""
        growth = 1.0
        for size in tensor.shape:
            if size % TOKENS == 0 and size <= MOST_FOLDED * TOKENS * self.shares:
                growth *= self.scale
        return growth

    def _weight_like(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._zeros:
            self._zeros[tensor.dtype] = torch.zeros((), dtype=tensor.dtype, device="cpu")
        return self._zeros[tensor.dtype].expand(tensor.shape)

    def _is_weight(self, tensor: Tensor) -> bool:
        zero = self._zeros.get(tensor.dtype)
        return zero is not None and tensor.untyped_storage() is zero.untyped_storage()


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
