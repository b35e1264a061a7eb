"""Sending many tensors in few collectives, and starting on gradients while the backward pass still runs."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.layout.shares import share_of
from raypar.nn.core import ops

BUCKET_BYTES = 16 << 20
LEAST_SLICE_BYTES = (
    1 << 20
)  # A rank's part of a bucket in an all-gather. With less, the latency of each hop would count.


def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective that works in place on all of `tensors`."""
    for bucket in _buckets(tensors, BUCKET_BYTES):
        flat = _joined(bucket)
        collective(flat)
        for tensor, part in zip(bucket, _parts(flat, bucket), strict=True):
            if tensor.data_ptr() != part.data_ptr():
                tensor.copy_(part)


def all_gather_slices(tensors: Mapping[Tensor, int], group: ProcessGroup) -> None:
    """Give every rank the others' slices of these tensors, each of which is cut by `share_bounds` along a dimension.

    An abort changes no rank's own slices, so it can be run again.
    """
    ranks, me = group.size(), group.rank()
    for bucket in _buckets(tensors, max(BUCKET_BYTES, ranks * LEAST_SLICE_BYTES)):
        own = []
        widths = []  # Of each tensor's longest slice, to which the others are padded.
        for tensor in bucket:
            dim = tensors[tensor]
            own.append(tensor.narrow(dim, *share_of(tensor.size(dim), ranks, me)).reshape(-1))
            widths.append(-(-tensor.size(dim) // ranks) * (tensor.numel() // tensor.size(dim)))
            if padding := widths[-1] - own[-1].numel():
                own.append(tensor.new_zeros(padding))
        sent = torch.cat(own)
        gathered = sent.new_empty(ranks, sent.numel())
        ops.all_gather_into(gathered.view(-1), sent, group)
        gathered[me] = sent  # An aborted collective leaves garbage there too.
        for tensor, slices in zip(bucket, gathered.split_with_sizes(widths, 1), strict=True):
            _copy_slices(tensor, tensors[tensor], slices)


def _copy_slices(tensor: Tensor, dim: int, slices: Tensor) -> None:
    """`slices` has a row for each rank. Equally long ones are copied at once, so no work grows with the ranks."""
    ranks = slices.size(0)
    rows, longer = divmod(tensor.size(dim), ranks)
    if longer:
        edge = longer * (rows + 1)
        _copy_slices(tensor.narrow(dim, 0, edge), dim, slices[:longer])
        shorter = tensor.narrow(dim, edge, tensor.size(dim) - edge)
        _copy_slices(shorter, dim, slices[longer:, : shorter.numel() // (ranks - longer)])
    elif rows:
        by_rank = tensor.view(*tensor.shape[:dim], ranks, rows, *tensor.shape[dim + 1 :])
        by_rank = by_rank.movedim(dim, 0) if dim else by_rank
        by_rank.copy_(slices.view(by_rank.shape))


class _Sent(NamedTuple):
    flat: Tensor
    work: Any


class Overlap:
    """Sums gradients over `group`, each bucket as soon as a backward pass has filled it and all before it.

    It takes the gradients away as it sends them. What a later pass adds, as reentrant checkpointing may, is left in
    `.grad` for `reduce_gradients`.
    """

    def __init__(self, parameters: Sequence[Tensor], group: ProcessGroup) -> None:
        self._group = group
        self._buckets = list(_buckets((each for each in reversed(parameters) if each.is_contiguous()), BUCKET_BYTES))
        self._ready: set[Tensor] = set()
        self._sent: list[_Sent] = []
        self._had_gradient: list[bool] = []

    @contextlib.contextmanager
    def last_pass(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for bucket in self._buckets:
                for parameter in bucket:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._on_ready))
            yield

    def finish(self) -> dict[Tensor, Tensor]:
        """The sums, by parameter, of those that had a gradient on any rank."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        if not self._sent:
            return {}
        users = torch.tensor(self._had_gradient, dtype=torch.int64, device=self._sent[0].flat.device)
        dist.all_reduce(users, group=self._group)
        sums: list[tuple[Tensor, Tensor]] = []
        for bucket, sent in zip(self._buckets, self._sent, strict=True):
            sent.work.wait()
            sums += zip(bucket, _parts(sent.flat, bucket), strict=True)
        return dict(each for each, count in zip(sums, users.tolist(), strict=True) if count)

    def _on_ready(self, parameter: Tensor) -> None:
        self._ready.add(parameter)
        while len(self._sent) < len(self._buckets) and self._ready.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        self._had_gradient += [each.grad is not None for each in bucket]
        flat = _joined([torch.zeros_like(each) if each.grad is None else each.grad for each in bucket])
        for parameter in bucket:
            parameter.grad = None
        self._sent.append(_Sent(flat, dist.all_reduce(flat, group=self._group, async_op=True)))


def _joined(bucket: Sequence[Tensor]) -> Tensor:
    return bucket[0].contiguous().view(-1) if len(bucket) == 1 else torch.cat([each.reshape(-1) for each in bucket])


def _parts(flat: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in bucket])
    return [part.view_as(each) for part, each in zip(parts, bucket, strict=True)]


def _buckets(tensors: Iterable[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    filling: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if filling[tensor.dtype] and sizes[tensor.dtype] + tensor.nbytes > most_bytes:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
    yield from filling.values()
