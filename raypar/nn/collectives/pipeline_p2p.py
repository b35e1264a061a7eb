"""Activations and gradients on their way between pipeline stages."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.errors import UsageError
from raypar.rank.context import Rank

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
_MOST_DIMS = 8


class Arrival(NamedTuple):
    """A receive that has been posted."""

    work: dist.Work | None
    tensor: Tensor
    tracked: bool = False

    def take(self) -> Tensor:
        """Wait for the tensor, and return it."""
        if self.work is not None:
            self.work.wait()
        return self.tensor.requires_grad_(self.tracked)


class PipelineP2P:
    """Sends and receives between this stage and its two neighbours.

    Neighbours must post their messages to each other in the same order: see `schedule.steps`. An activation is
    announced by its shape, so microbatches may differ. That goes from host to host, and does not wait for the device.
    """

    def __init__(self, me: Rank) -> None:
        self._device = me.device
        self._next = (me.coords.pp + 1) % me.size("pp")
        self._previous = (me.coords.pp - 1) % me.size("pp")
        self._sending: deque[tuple[dist.Work, Tensor]] = deque()
        if me.size("pp") > 1:
            members = me.peers("pp")
            self._data = me.process.groups.get("pipeline", members)
            self._shapes = me.process.groups.get("pipeline", members, on_host=True)

    def send_activation(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES or tensor.ndim > _MOST_DIMS:
            what = f"{tensor.dtype} of {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise UsageError(
                f"A stage must end in one float, int or bool tensor of up to {_MOST_DIMS} dims, not {what}."
            )
        header = [_DTYPES.index(tensor.dtype), tensor.requires_grad, *tensor.shape, *[-1] * (_MOST_DIMS - tensor.ndim)]
        self._send(torch.tensor(header, device="cpu"), self._shapes, self._next)
        self._send(tensor, self._data, self._next)

    def receive_activation(self) -> Arrival:
        """Wait for an activation's shape, and post the receive for its values."""
        header = torch.empty(2 + _MOST_DIMS, dtype=torch.int64, device="cpu")
        dist.recv(header, group=self._shapes, group_src=self._previous)
        dtype, tracked, *shape = header.tolist()
        tensor = torch.empty([size for size in shape if size >= 0], dtype=_DTYPES[dtype], device=self._device)
        return Arrival(dist.irecv(tensor, group=self._data, group_src=self._previous), tensor, bool(tracked))

    def send_gradient(self, activation: Tensor) -> None:
        """Send the gradient of a received activation back to the stage before."""
        grad = torch.zeros_like(activation) if activation.grad is None else activation.grad
        self._send(grad, self._data, self._previous)

    def receive_gradient(self, activation: Tensor) -> Arrival:
        tensor = torch.empty_like(activation, memory_format=torch.contiguous_format)
        return Arrival(dist.irecv(tensor, group=self._data, group_src=self._next), tensor)

    def finish(self) -> None:
        """Wait until all sends have ended."""
        while self._sending:
            self._sending.popleft()[0].wait()

    def _send(self, tensor: Tensor, group: dist.ProcessGroup, target: int) -> None:
        while self._sending and self._sending[0][0].is_completed():
            self._sending.popleft()[0].wait()
        tensor = tensor.detach().contiguous()
        if work := dist.isend(tensor, group=group, group_dst=target):
            self._sending.append((work, tensor))
