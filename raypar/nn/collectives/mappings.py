"""Collectives that autograd sees through.

Along tp every rank computes the same loss, which counts once. Along the other axes the ranks' losses add up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from raypar.ipc.tensors import bytes_of
from raypar.nn.collectives import plain_data
from raypar.nn.shards.spans import CopiedSpans
from raypar.patches import torch_internals
from raypar.rank.state import current

Move = Callable[[Tensor], Tensor]
# Under the names that this version of torch does not warn of.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Paired(torch.autograd.Function):
    """An autograd function made of any two functions, one for each direction."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def paired(tensor: Tensor, there: Move, back: Move) -> Tensor:
    """`there(tensor)`, whose gradient is `back(grad)`."""
    function: Any = _Paired
    return function.apply(tensor, there, back) if is_tracked(tensor) else there(tensor)


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd would record an operation on this tensor."""
    return tensor.requires_grad and torch.is_grad_enabled()


def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Return the sum over the group, as a new tensor. Outside autograd."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    all_reduce(total, group)
    return total


def all_reduce(tensor: Tensor, group: ProcessGroup) -> None:
    """Sum a tensor over the group, in place.

    It skips a group of one, for which torch's own NCCL would make a communicator.
    """
    if group.size() > 1:
        dist.all_reduce(tensor, group=group)


def all_gather_into(output: Tensor, tensor: Tensor, group: ProcessGroup, async_op: bool = False) -> Any:
    return _all_gather(output, tensor, group=group, async_op=async_op)


def reduce_scatter_into(output: Tensor, tensor: Tensor, group: ProcessGroup, async_op: bool = False) -> Any:
    return _reduce_scatter(output, tensor, group=group, async_op=async_op)


def copy_to_tp_region(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Take a tensor that is equal on all ranks of `group` into sharded work. Forward: nothing. Backward: the sum."""
    return paired(tensor, _same, lambda grad: summed(grad, group))


def reduce_from_tp_region(partial: Tensor, group: ProcessGroup) -> Tensor:
    """End sharded work. Forward: the sum over `group`, which may overwrite `partial`. Backward: nothing."""
    if is_tracked(partial):
        return paired(partial, lambda tensor: summed(tensor, group), _same)
    all_reduce(partial, group)
    return partial


def with_copies_summed(weight: Tensor, copies: CopiedSpans, group: ProcessGroup) -> Tensor:
    """Use a weight of which several ranks hold the same spans, such as shared key-value heads.

    Forward: nothing. Backward: each copy of a span gets the sum of all copies' gradients.
    """

    def back(grad: Tensor) -> Tensor:
        grad = grad.clone()
        rows = grad.movedim(copies.dim, 0)
        totals = rows.new_zeros(copies.length, *rows.shape[1:])
        for own, among_all, length in copies.places:
            totals[among_all : among_all + length] = rows[own : own + length]
        dist.all_reduce(totals, group=group)
        for own, among_all, length in copies.places:
            rows[own : own + length] = totals[among_all : among_all + length]
        return grad

    return paired(weight, _same, back)


def gathered(tensor: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Every rank's tensor, end to end along `dim`. Outside autograd."""
    if len(sizes) == 1:
        return tensor.clone()
    dim %= tensor.ndim
    own = _padded(tensor, dim, longest := max(sizes)).contiguous()
    parts = own.new_empty(len(sizes), *own.shape)
    all_gather_into(parts.view(-1), own.view(-1), group)
    if min(sizes) == longest:
        return parts.movedim(0, dim).flatten(dim, dim + 1)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def scattered(tensor: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """This rank's slice, along `dim`, of the sum of every rank's tensor. Outside autograd."""
    if len(sizes) == 1:
        return tensor.clone()
    dim %= tensor.ndim
    if min(sizes) == (longest := max(sizes)):
        parts = torch.unflatten(tensor, dim, (len(sizes), longest)).movedim(dim, 0).contiguous()
    else:
        parts = torch.stack([_padded(part, dim, longest) for part in tensor.split_with_sizes(sizes, dim)]).contiguous()
    own = parts.new_empty(parts.shape[1:])
    reduce_scatter_into(own.view(-1), parts.view(-1), group)
    return own if sizes[group.rank()] == longest else own.narrow_copy(dim, 0, sizes[group.rank()])


def gather(tensor: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup, losses_add: bool = False) -> Tensor:
    """Forward: `gathered`. Backward: this rank's slice; of the sum, if each rank has a term of the gradient."""

    def back(grad: Tensor) -> Tensor:
        if losses_add:
            return scattered(grad, dim, sizes, group)
        return grad.narrow(dim, sum(sizes[: group.rank()]), sizes[group.rank()]).contiguous()

    # Autograd forbids writing to a view that a function of ours has made.
    return paired(tensor, lambda tensor: gathered(tensor, dim, sizes, group).detach(), back)


def reduce_scatter(tensor: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: `scattered`. Backward: `gathered`."""
    return paired(
        tensor, lambda tensor: scattered(tensor, dim, sizes, group), lambda grad: gathered(grad, dim, sizes, group)
    )


def split(tensor: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: a copy of this rank's slice of a replicated tensor, so that the whole can be freed. Backward: `gathered`."""
    start, size = sum(sizes[: group.rank()]), sizes[group.rank()]
    return paired(
        tensor, lambda tensor: tensor.narrow(dim, start, size).clone(), lambda grad: gathered(grad, dim, sizes, group)
    )


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup) -> Tensor:
    """Send `sent[i]` rows to rank i, and take `received[i]` from it. Backward: the way back."""

    def move(tensor: Tensor, going: Sequence[int], coming: Sequence[int]) -> Tensor:
        result = tensor.new_empty(sum(coming), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), list(coming), list(going), group=group)
        return result

    if group.size() == 1:
        return rows
    return paired(rows, lambda tensor: move(tensor, sent, received), lambda grad: move(grad, received, sent))


def all_objects(value: Any, group: ProcessGroup) -> list[Any]:
    """Every rank's value, which must be plain data. Whoever can reach a rank could make `all_gather_object` run code."""
    if group.size() == 1:
        return [value]
    device = torch_internals.distributed._get_object_coll_device(group)
    own = torch.frombuffer(bytearray(plain_data.pack(value)), dtype=torch.uint8)
    sizes = gathered(torch.tensor([len(own)], device=device), 0, [1] * group.size(), group).tolist()
    current().process.raise_if_aborted()  # After an abort the sizes are garbage.
    everyones = torch.empty(group.size(), max(sizes), dtype=torch.uint8, device=device)
    dist.all_gather(list(everyones), functional.pad(own, (0, max(sizes) - len(own))).to(device), group=group)
    return [plain_data.unpack(bytes(bytes_of(row[:size]))) for row, size in zip(everyones, sizes, strict=True)]


def merged(values: Mapping[str, Any], group: ProcessGroup) -> dict[str, Any]:
    """All ranks' entries. Only the first rank that has a key sends its value, so replicas add little to the cost."""
    earlier = {key for keys in all_objects(list(values), group)[: group.rank()] for key in keys}
    own = {key: value for key, value in values.items() if key not in earlier}
    return {key: value for entries in all_objects(own, group) for key, value in entries.items()}


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    if tensor.size(dim) == length:
        return tensor
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, length - tensor.size(dim)])


def _same(tensor: Tensor) -> Tensor:
    return tensor
