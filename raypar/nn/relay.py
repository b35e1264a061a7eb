"""Activations and gradients on their way between pipeline stages."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.errors import UsageError
from raypar.rank.context import Rank

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
_MOST_DIMS = 8


class Relay:
    """Sends never wait, and an activation is announced by its shape, so microbatches may differ.

    On NCCL a send holds its stream until it is received. So each kind of traffic has a group of its own, in which
    messages between two stages flow one way only.
    """

    def __init__(self, me: Rank) -> None:
        self._me, self._stage, self._pp = me, me.coords.pp, me._geometry.pp
        self._sending: list[tuple[Any, Tensor]] = []
        members = me._geometry.group_of(me.rank, "pp")
        self._groups = {
            (step, wraps): me._process.groups.get(f"pp {name}{' again' * wraps}", members)
            for wraps in ((False, True) if (me._geometry.vpp or 1) > 1 else (False,))
            for step, name in ((1, "forward"), (-1, "backward"))
            if self._pp > 1
        }

    def send_activation(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES or tensor.ndim > _MOST_DIMS:
            what = f"{tensor.dtype} of {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise UsageError(
                f"A stage must end in one float, int or bool tensor of up to {_MOST_DIMS} dims, not {what}."
            )
        header = [_DTYPES.index(tensor.dtype), tensor.requires_grad, *tensor.shape, *[-1] * (_MOST_DIMS - tensor.ndim)]
        self._send(torch.tensor(header, device=self._me.device), 1)
        self._send(tensor, 1)

    def receive_activation(self) -> Tensor:
        device = self._me.device
        dtype, tracked, *shape = self._receive(
            torch.empty(2 + _MOST_DIMS, dtype=torch.int64, device=device), 1
        ).tolist()
        tensor = torch.empty([size for size in shape if size >= 0], dtype=_DTYPES[dtype], device=device)
        return self._receive(tensor, 1).requires_grad_(bool(tracked))

    def send_gradient(self, activation: Tensor) -> None:
        self._send(torch.zeros_like(activation) if activation.grad is None else activation.grad, -1)

    def receive_gradient(self, activation: Tensor) -> Tensor:
        return self._receive(torch.empty_like(activation, memory_format=torch.contiguous_format), -1)

    def finish(self) -> None:
        while self._sending:
            self._sending.pop(0)[0].wait()

    def _send(self, tensor: Tensor, step: int) -> None:
        while self._sending and self._sending[0][0].is_completed():
            self._sending.pop(0)[0].wait()
        target, tensor = self._stage + step, tensor.detach().contiguous()
        group = self._groups[step, not 0 <= target < self._pp]
        self._sending.append((dist.isend(tensor, group=group, group_dst=target % self._pp), tensor))

    def _receive(self, tensor: Tensor, step: int) -> Tensor:
        source = self._stage - step
        dist.recv(tensor, group=self._groups[step, not 0 <= source < self._pp], group_src=source % self._pp)
        return tensor
