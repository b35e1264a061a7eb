"""The tensors that an optimizer updates in the place of a rank's slices of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raypar.nn.training.buckets import buckets_of, flatten, unflatten
from raypar.patches import torch_internals

WEIGHT_BYTES = 32 << 20  # Of the slices whose masters share one tensor. A step makes a few temporary tensors like it.


class _MasterBucket(NamedTuple):
    """Master weights that share one tensor."""

    indices: list[int]
    flat: Tensor  # Their masters, end to end.


class MasterWeights:
    """The float32 copies through which narrower weights are updated.

    Of a slice that is wide enough, the master is a view. The others lie in buckets, which take few operations each. The
    methods take all the slices, or their gradients, in the order in which they were added. Call them without autograd.
    """

    def __init__(self) -> None:
        self.masters: list[nn.Parameter] = []
        self._kinds: list[tuple[torch.dtype, torch.device]] = []  # Of the slices, when the buckets were made.
        self._buckets: list[_MasterBucket] = []
        self._single: list[int] = []

    def add(self, weight: Tensor, least_dtype: torch.dtype | None) -> nn.Parameter:
        """Make the master of one more slice, and return it."""
        dtype = torch.promote_types(weight.dtype, least_dtype or weight.dtype)
        self.masters.append(nn.Parameter(weight.to(dtype).contiguous()))
        return self.masters[-1]

    def prepare(self, weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """Give the masters their gradients. A weight that something else has set since the last step replaces its master."""
        self.arrange(weights)
        for index in self._single:
            master, grad = self.masters[index], grads[index]
            if master.dtype == weights[index].dtype:
                master.data = weights[index].contiguous()
            master.grad = None if grad is None else grad.to(master.dtype).contiguous()
        for indices, flat in self._buckets:
            current = flatten([weights[index] for index in indices])
            torch.where(flat.to(current.dtype) == current, flat, current, out=flat)
            given = {index: grad for index in indices if (grad := grads[index]) is not None}
            if narrow := {index: grad for index, grad in given.items() if grad.dtype != flat.dtype}:
                like = list(narrow.values())
                given.update(zip(narrow, unflatten(flatten(like).to(flat.dtype), like), strict=True))
            for index, grad in given.items():
                self.masters[index].grad = grad.contiguous()

    def clear_gradients(self) -> None:
        for master in self.masters:
            master.grad = None

    def copy_into(self, weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """After a step, write the masters back into the weights that had a gradient."""
        for indices in (self._single, *(bucket.indices for bucket in self._buckets)):
            stepped = [index for index in indices if grads[index] is not None]
            if apart := [index for index in stepped if weights[index].data_ptr() != self.masters[index].data_ptr()]:
                torch_internals.foreach_copy_(
                    [weights[index] for index in apart], [self.masters[index] for index in apart]
                )

    def arrange(self, weights: Sequence[Tensor]) -> None:
        """Put the masters in buckets, if a slice has been added or has changed its type or its device."""
        if self._kinds == (kinds := [(weight.dtype, weight.device) for weight in weights]):
            return
        for weight, master in zip(weights, self.masters, strict=True):
            master.data = weight.contiguous() if weight.dtype == master.dtype else master.data.to(weight.device)
        pairs = enumerate(zip(weights, self.masters, strict=True))
        narrow = {weight: index for index, (weight, master) in pairs if weight.dtype != master.dtype and weight.numel()}
        self._single = sorted(set(range(len(weights))).difference(narrow.values()))
        self._buckets = []
        for bucket in buckets_of(narrow, WEIGHT_BYTES):
            indices = [narrow[weight] for weight in bucket]
            masters = [self.masters[index] for index in indices]
            self._buckets.append(_MasterBucket(indices, flat := flatten(masters).detach()))
            for master, view in zip(masters, unflatten(flat, masters), strict=True):
                master.data = view
        self._kinds = kinds
