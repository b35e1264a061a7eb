"""The slice of each parameter that one replica updates, and gradients of which it holds only that slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.layout.shares import share_of
from raypar.nn.collectives.host import device_group
from raypar.nn.shards.inventory import Block, LocalShard, is_dtensor
from raypar.nn.training.buckets import all_gather_slices
from raypar.nn.training.wide_gradients import set_gradient
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part, pytree
from raypar.rank.context import Rank

_IS_SLICED = "_is_sliced_over_replicas"  # An attribute of a parameter.


class Slicing(NamedTuple):
    """How one parameter is shared out among the ranks of `group`. With none, each keeps all that it holds."""

    group: ProcessGroup | None = None
    dim: int = 0
    start: int = 0  # Of this rank's slice.
    length: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        """Return this rank's slice of the parameter, or of its gradient."""
        if isinstance(tensor, ScatteredGradient):
            return tensor.whole() if self.group is None else local_part(tensor)
        return local_part(tensor) if self.group is None else tensor.narrow(self.dim, self.start, self.length)

    def place(self, held: LocalShard, own: Tensor) -> LocalShard:
        """Describe `own`, which has the shape of this rank's slice, as a part of the whole model's tensor."""
        if is_dtensor(held.tensor):
            offsets = torch_internals.local_offsets(held.tensor)
        elif self.group is not None:
            offsets = tuple(self.start * (dim == self.dim) for dim in range(own.ndim))
        else:
            return held._replace(tensor=own)
        return held._replace(tensor=own, within=Block(offsets, held.tensor))


def replica_axes(held: LocalShard) -> tuple[str, ...]:
    """Return the axes along which ranks compute with the same part of a parameter, on other tokens."""
    return ("edp",) if held.is_expert else ("dp", "cp")


def slicing_of(held: LocalShard, me: Rank) -> Slicing:
    """Decide how a parameter is shared out over its replicas. FSDP's are shared out already."""
    group = device_group(me, *replica_axes(held))
    shape = held.tensor.shape
    if group.size() == 1 or not shape or 0 in shape or is_dtensor(held.tensor):
        return Slicing()
    dim = sliced_dim(shape, group.size())
    return Slicing(group, dim, *share_of(shape[dim], group.size(), group.rank()))


def sliced_dim(shape: Sequence[int], ranks: int) -> int:
    """Choose the dimension along which a parameter is shared out.

    Slices of rows need no copy, but a few rows make unequal shares.
    """
    return 0 if shape[0] % ranks == 0 or shape[0] >= 8 * ranks else shape.index(max(shape))


def mark_sliced(parameter: Tensor) -> None:
    """Note that an optimizer needs only this rank's slice of a parameter's gradient."""
    vars(parameter)[_IS_SLICED] = True


def is_sliced(parameter: Tensor) -> bool:
    return _IS_SLICED in vars(parameter)


def gradient_of(held: LocalShard) -> LocalShard:
    """Describe a parameter's gradient as a part of the whole model's, without gathering it."""
    grad = held.tensor.grad
    assert grad is not None
    if isinstance(grad, ScatteredGradient):
        return grad._slicing.place(held, local_part(grad))
    return held._replace(tensor=grad)


def set_local_gradients(gradients: Mapping[Tensor, Tensor], slicings: Mapping[Tensor, Slicing]) -> None:
    """Give parameters their gradients, of which this rank may have only its slices."""
    shared: dict[ProcessGroup, _ReplicaSlices] = {}
    for parameter, grad in gradients.items():
        if (slicing := slicings[parameter]).group is not None:
            slices = shared.setdefault(slicing.group, _ReplicaSlices(slicing.group))
            grad = ScatteredGradient(slices, grad, slicing, parameter.shape)
        elif is_dtensor(parameter):
            grad = torch_internals.dtensor_like(parameter, grad)
        elif grad.layout is torch.strided and not parameter.is_contiguous() and grad.stride() != parameter.stride():
            grad = torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)  # Fused optimizers take them for alike.
        set_gradient(parameter, grad)


class _ReplicaSlices:
    """This rank's slices of all the gradients that one step has scattered over a group."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.forms: list[tuple[Slicing, torch.Size]] = []
        self.own: list[Tensor] = []
        self.wholes: dict[int, Tensor] = {}  # By number.

    def gather(self) -> None:
        """Make all the gradients whole. One by one, ranks that read them in different orders would mix them up."""
        with torch.inference_mode(False), torch.no_grad():
            wholes = {}
            for own, (slicing, shape) in zip(self.own, self.forms, strict=True):
                slicing.of(whole := own.new_empty(shape)).copy_(own)
                wholes[whole] = slicing.dim
            all_gather_slices(wholes, self.group)
            for number, whole in enumerate(wholes):
                if number not in self.wholes:
                    self.adopt(number, whole)

    def adopt(self, number: int, whole: Tensor) -> None:
        self.wholes[number], self.own[number] = whole, self.forms[number][0].of(whole)


class ScatteredGradient(Tensor):
    """A `.grad` of which each replica holds only the slice that its optimizer needs.

    It has the whole gradient's shape. Any operation on it first gathers the whole, so all replicas must run one.
    """

    _slices: _ReplicaSlices
    _number: int
    _slicing: Slicing

    def __new__(cls, slices: _ReplicaSlices, own: Tensor, slicing: Slicing, shape: torch.Size) -> ScatteredGradient:
        grad: ScatteredGradient = Tensor._make_wrapper_subclass(cls, shape, dtype=own.dtype, device=own.device)
        grad._slices, grad._number, grad._slicing = slices, len(slices.own), slicing
        slices.own.append(own)
        slices.forms.append((slicing, shape))
        return grad

    @property
    def _local_tensor(self) -> Tensor:
        """This rank's slice, under the name that a DTensor gives it."""
        return self._slices.own[self._number]

    def held(self) -> Tensor:
        """Return all of the gradient that this rank has: its slice, or the whole once that has been gathered."""
        return self._slices.wholes.get(self._number, self._local_tensor)

    def whole(self) -> Tensor:
        if self._number not in self._slices.wholes:
            self._slices.gather()
        return self._slices.wholes[self._number]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default):  # That needs no values.
            for grad in (leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, cls)):
                grad._slices.adopt(grad._number, grad._local_tensor.new_empty(grad.shape))
        args, kwargs = pytree.tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    # The rest is what torch does not dispatch.

    @property
    def data(self) -> Tensor:
        return self.whole()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.whole().copy_(values)

    def data_ptr(self) -> int:
        return self.whole().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach, (self.whole(),)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.whole().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ScatteredGradient(size={tuple(self.shape)}, on_this_rank={self.held()})"
