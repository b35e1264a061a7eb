"""Activations and gradients on their way between pipeline stages."""

from __future__ import annotations

import pickle
from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.rank.context import Rank


class Activations(NamedTuple):
    """What one chunk of layers passes to the next."""

    tensors: list[Tensor]
    note: bytes = b""  # What they are, for the host.

    @property
    def tracked(self) -> list[Tensor]:
        """The tensors whose gradients come back."""
        return [tensor for tensor in self.tensors if tensor.requires_grad]


class Arrival(NamedTuple):
    """Receives that have been posted."""

    works: list[dist.Work | None]
    activations: Activations
    are_tracked: list[bool]

    def take(self) -> Activations:
        """Wait for the tensors, and return them."""
        for work, tensor, is_tracked in zip(self.works, self.activations.tensors, self.are_tracked, strict=True):
            if work is not None:
                work.wait()
            tensor.requires_grad_(is_tracked)
        return self.activations


class PipelineP2P:
    """Sends and receives between this stage and its two neighbours.

    Neighbours must post their messages to each other in the same order: see `schedule.steps`. Activations are
    announced by their shapes, so microbatches may differ. That goes from host to host, and does not wait for the device.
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

    def send_activations(self, activations: Activations) -> None:
        forms = [(tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in activations.tensors]
        header = torch.frombuffer(bytearray(pickle.dumps((forms, activations.note))), dtype=torch.uint8)
        self._send(torch.tensor([len(header)], device="cpu"), self._shapes, self._next)
        self._send(header, self._shapes, self._next)
        for tensor in activations.tensors:
            self._send(tensor.to(self._device), self._data, self._next)

    def receive_activations(self) -> Arrival:
        """Wait for the activations' shapes, and post the receives for their values."""
        dist.recv(
            length := torch.empty(1, dtype=torch.int64, device="cpu"), group=self._shapes, group_src=self._previous
        )
        header = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(header, group=self._shapes, group_src=self._previous)
        forms, note = pickle.loads(header.numpy().tobytes())
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype, _ in forms]
        works = [dist.irecv(tensor, group=self._data, group_src=self._previous) for tensor in tensors]
        return Arrival(works, Activations(tensors, note), [is_tracked for *_, is_tracked in forms])

    def send_gradients(self, received: Activations) -> None:
        """Send the gradients of received activations back to the stage before."""
        for tensor in received.tracked:
            self._send(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad, self._data, self._previous)

    def receive_gradients(self, sent: Activations) -> Arrival:
        tensors = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in sent.tracked]
        works = [dist.irecv(tensor, group=self._data, group_src=self._next) for tensor in tensors]
        return Arrival(works, Activations(tensors), [False] * len(tensors))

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
