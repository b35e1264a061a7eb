"""Sending many tensors in few collectives, and starting on gradients while the backward pass still runs."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

BUCKET_BYTES = 16 << 20


def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective that works in place on all of `tensors`."""
    for bucket in _buckets(tensors):
        flat = _joined(bucket)
        collective(flat)
        for tensor, part in zip(bucket, _parts(flat, bucket), strict=True):
            if tensor.data_ptr() != part.data_ptr():
                tensor.copy_(part)


def broadcast(tensors: Iterable[Tensor], group: ProcessGroup, source: int) -> None:
    """The source sends copies, since an aborted collective may overwrite what it was given."""
    collective = functools.partial(dist.broadcast, group=group, group_src=source)
    if group.rank() != source:
        in_buckets(tensors, collective)
        return
    for bucket in _buckets(tensors):
        collective(torch.cat([each.reshape(-1) for each in bucket]))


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
        self._buckets = list(_buckets(each for each in reversed(parameters) if each.is_contiguous()))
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


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if filling[tensor.dtype] and sizes[tensor.dtype] + tensor.nbytes > BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
    yield from filling.values()
