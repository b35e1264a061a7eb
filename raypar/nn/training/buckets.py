"""Sending many tensors in few collectives, and starting on gradients while the backward pass still runs."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.layout.shares import share_of
from raypar.nn.collectives import mappings
from raypar.patches import torch_internals

BUCKET_BYTES = 16 << 20
# In an all-gather, a bucket grows with the ranks. With smaller parts for each, the latency of each hop would count.
LEAST_SLICE_BYTES = 4 << 20
MOST_GATHERED_BYTES = 1 << 30


def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective that works in place on all of `tensors`."""
    for bucket in buckets_of(tensors, BUCKET_BYTES):
        flat = flatten(bucket)
        collective(flat)
        for tensor, part in zip(bucket, unflatten(flat, bucket), strict=True):
            if tensor.data_ptr() != part.data_ptr():
                tensor.copy_(part)


def all_gather_slices(tensors: Mapping[Tensor, int], group: ProcessGroup) -> None:
    """Give every rank the others' slices of these tensors, each of which is cut by `share_bounds` along a dimension.

    An abort changes no rank's own slices, so it can be run again.
    """
    ranks, me = group.size(), group.rank()
    for bucket in buckets_of(tensors, min(max(BUCKET_BYTES, ranks * LEAST_SLICE_BYTES), MOST_GATHERED_BYTES)):
        dims = [tensors[tensor] for tensor in bucket]
        own = []
        widths = []  # Of each tensor's longest slice, to which the others are padded.
        for tensor, dim in zip(bucket, dims, strict=True):
            rows = tensor.shape[dim]
            start, length = share_of(rows, ranks, me)
            own.append(tensor.narrow(dim, start, length))
            widths.append(tensor.numel() // rows * -(-rows // ranks))
            if length * ranks < rows:
                own.append(tensor.new_zeros(tensor.numel() // rows))
        sent = flatten(own)
        gathered = sent.new_empty(ranks, sent.numel())
        mappings.all_gather_into(gathered.view(-1), sent, group)
        gathered[me] = sent  # An aborted collective leaves garbage there too.
        columns = gathered.split_with_sizes(widths, 1)
        targets, sources = zip(*itertools.chain(*map(_by_rank, bucket, dims, columns)), strict=True)
        torch_internals.foreach_copy_(targets, sources)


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


class _Sent(NamedTuple):
    """A bucket whose all-reduce has been started."""

    flat: Tensor
    work: Any


class OverlappedReducer:
    """Sums gradients over `group`, each bucket as soon as a backward pass has filled it and all before it.

    It takes the gradients away as it sends them. What a later pass adds, as reentrant checkpointing may, is left in
    `.grad` for `reduce_gradients`.
    """

    def __init__(self, parameters: Sequence[Tensor], group: ProcessGroup) -> None:
        self._group = group
        self._buckets = list(
            buckets_of((parameter for parameter in reversed(parameters) if parameter.is_contiguous()), BUCKET_BYTES)
        )
        self._ready: set[Tensor] = set()
        self._sent: list[_Sent] = []
        self._had_gradient: list[bool] = []

    @contextlib.contextmanager
    def last_pass(self) -> Iterator[None]:
        """Hook the parameters for a step's last backward pass, in which their gradients become final."""
        with contextlib.ExitStack() as stack:
            for bucket in self._buckets:
                for parameter in bucket:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._on_ready))
            yield

    def finish(self) -> dict[Tensor, Tensor]:
        """Send the remaining buckets, and return the sum of each parameter that had a gradient on any rank."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        if not self._sent:
            return {}
        users = torch.tensor(self._had_gradient, dtype=torch.int64, device=self._sent[0].flat.device)
        dist.all_reduce(users, group=self._group)
        sums: list[tuple[Tensor, Tensor]] = []
        for bucket, sent in zip(self._buckets, self._sent, strict=True):
            sent.work.wait()
            sums += zip(bucket, unflatten(sent.flat, bucket), strict=True)
        return dict(pair for pair, count in zip(sums, users.tolist(), strict=True) if count)

    def _on_ready(self, parameter: Tensor) -> None:
        self._ready.add(parameter)
        while len(self._sent) < len(self._buckets) and self._ready.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        self._had_gradient += [tensor.grad is not None for tensor in bucket]
        flat = flatten([torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in bucket])
        for parameter in bucket:
            parameter.grad = None
        self._sent.append(_Sent(flat, dist.all_reduce(flat, group=self._group, async_op=True)))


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
