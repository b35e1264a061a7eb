"""Sending many tensors in few collectives."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.layout.shares import share_of
from raypar.nn.collectives import mappings
from raypar.patches import torch_internals
from raypar.patches.torch_internals import c10d

BUCKET_BYTES = 16 << 20
# A bucket grows with the ranks. With smaller parts for each, the latency of each hop would count.
LEAST_SLICE_BYTES = 4 << 20
MOST_BUCKET_BYTES = 1 << 30
LEAST_UNPACKED_BYTES = 128 << 10  # Of a slice. Smaller ones cost less to pack than to send one by one.


class Reduction(NamedTuple):
    """A sum over ranks that has been started."""

    work: Any
    sums: list[Tensor]  # One for each tensor that was given. They have their values once `work` has been waited for.


def bucket_bytes(group: ProcessGroup) -> int:
    return min(max(BUCKET_BYTES, group.size() * LEAST_SLICE_BYTES), MOST_BUCKET_BYTES)


def needs_packing(tensor: Tensor, dim: int, ranks: int) -> bool:
    """Whether a tensor's slices are copied into a bucket. Large equal ones that lie end to end go as they are."""
    is_even = dim == 0 and len(tensor) % ranks == 0 and tensor.is_contiguous()
    return not is_even or tensor.nbytes < ranks * LEAST_UNPACKED_BYTES


def start_all_reduce(tensors: Sequence[Tensor], dtype: torch.dtype, group: ProcessGroup) -> Reduction:
    """Begin to sum tensors over a group, in `dtype`."""
    flat = flatten(tensors).to(dtype)
    return Reduction(dist.all_reduce(flat, group=group, async_op=True), unflatten(flat, tensors))


def start_unpacked_reduce_scatter(tensors: Sequence[Tensor], dtype: torch.dtype, group: Any) -> Reduction:
    """Begin to sum tensors over a group, in `dtype`. Each rank gets an equal share of the rows of each."""
    sent = [tensor.to(dtype).contiguous() for tensor in tensors]
    sums = [tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:]) for tensor in sent]
    return Reduction(group.reduce_scatter_tensor_coalesced(sums, sent, c10d.ReduceScatterOptions()), sums)


def start_reduce_scatter(tensors: Mapping[Tensor, int], dtype: torch.dtype, group: ProcessGroup) -> Reduction:
    """The same for slices of any size, each along the given dimension."""
    ranks = group.size()
    widths = [_width(tensor, dim, ranks) for tensor, dim in tensors.items()]
    sent = next(iter(tensors)).new_empty(ranks, sum(widths), dtype=dtype)
    sources, targets = _views(tensors, sent.split_with_sizes(widths, 1))
    torch_internals.foreach_copy_(targets, sources)
    received = sent.new_empty(sum(widths))
    sums = []
    for (tensor, dim), column in zip(tensors.items(), received.split_with_sizes(widths), strict=True):
        shape = torch.Size(
            share_of(size, ranks, group.rank())[1] if at == dim else size for at, size in enumerate(tensor.shape)
        )
        sums.append(column[: shape.numel()].view(shape))
    return Reduction(mappings.reduce_scatter_into(received, sent.view(-1), group, async_op=True), sums)


def all_gather_slices(tensors: Mapping[Tensor, int], group: ProcessGroup) -> None:
    """Give every rank the others' slices of these tensors, each of which is cut by `share_bounds` along a dimension.

    One bucket is on its way while the next is packed, and the one before is unpacked.
    """
    ranks, me = group.size(), group.rank()
    packed = {tensor: dim for tensor, dim in tensors.items() if needs_packing(tensor, dim, ranks)}
    works = []
    for members in buckets_of((tensor for tensor in tensors if tensor not in packed), MOST_BUCKET_BYTES):
        wholes = [tensor.detach() for tensor in members]
        slices = [whole.narrow(0, *share_of(len(whole), ranks, me)) for whole in wholes]
        works.append(group.allgather_into_tensor_coalesced(wholes, slices, c10d.AllgatherOptions()))
    moving: deque[tuple[Any, dict[Tensor, int], Tensor]] = deque()

    def unpack(work: Any, bucket: dict[Tensor, int], gathered: Tensor) -> None:
        work.wait()
        widths = [_width(tensor, dim, ranks) for tensor, dim in bucket.items()]
        torch_internals.foreach_copy_(*_views(bucket, gathered.split_with_sizes(widths, 1)))

    for members in buckets_of(packed, bucket_bytes(group)):
        bucket = {tensor: tensors[tensor] for tensor in members}
        own = []
        for tensor, dim in bucket.items():
            own.append(part := tensor.narrow(dim, *share_of(tensor.shape[dim], ranks, me)))
            if missing := _width(tensor, dim, ranks) - part.numel():
                own.append(tensor.new_empty(missing))
        sent = flatten(own)
        gathered = sent.new_empty(ranks, sent.numel())
        moving.append((mappings.all_gather_into(gathered.view(-1), sent, group, async_op=True), bucket, gathered))
        if len(moving) > 1:
            unpack(*moving.popleft())
    for last in moving:
        unpack(*last)
    for work in works:
        work.wait()
    torch.autograd.graph.increment_version(list(tensors))  # A collective's writes do not count.


def _width(tensor: Tensor, dim: int, ranks: int) -> int:
    """Return the elements of a tensor's longest slice, to which the others are padded."""
    rows = tensor.shape[dim]
    return tensor.numel() // rows * -(-rows // ranks)


def _views(tensors: Mapping[Tensor, int], columns: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return views that cover the tensors, and their matches in `columns`, each of which has a row for each rank."""
    wholes, slices = zip(*itertools.chain(*map(_by_rank, tensors, tensors.values(), columns)), strict=True)
    return list(wholes), list(slices)


def _by_rank(tensor: Tensor, dim: int, slices: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Views of `tensor`, each with its match in `slices`, which has a row for each rank.

    One view takes in all slices of one length, so no work grows with the ranks.
    """
    ranks = slices.shape[0]
    rows, longer = divmod(tensor.shape[dim], ranks)
    if longer:
        first, rest = tensor.tensor_split([longer * (rows + 1)], dim)
        shorter = _by_rank(rest, dim, slices[longer:, : rest.numel() // (ranks - longer)]) if rows else []
        return _by_rank(first, dim, slices[:longer]) + shorter
    if dim == 0 and tensor.is_contiguous():
        return [(tensor.view(ranks, -1), slices)]
    view = torch.unflatten(tensor, dim, (ranks, rows)).movedim(dim, 0)
    return [(view, slices.view(view.shape))]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors end to end. Of a single contiguous tensor, the result is a view."""
    flat: Tensor = torch_internals.flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `flatten`, as views. torch's own function loses the shape of an empty tensor."""
    parts = torch_internals.unflatten_dense_tensors(flat, like)
    return [part if part.numel() else part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]


def buckets_of(tensors: Iterable[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """Group tensors of one type into lists of up to `most_bytes`, in their order."""
    filling: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if filling[tensor.dtype] and sizes[tensor.dtype] + tensor.nbytes > most_bytes:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
    yield from filling.values()
