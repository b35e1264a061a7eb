"""What the NCCL backend asks of a library that binds NCCL, and the answer for a group of one rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import torch.distributed as dist
from torch import Tensor

from raypar.comm.collectives import Collectives, copy_elements
from raypar.patches.torch_internals import c10d


class NcclTransfer(NamedTuple):
    """One send or receive on a communicator."""

    is_send: bool
    tensor: Tensor
    peer: int  # Its rank in the communicator.


class Communicator(Protocol):
    """One NCCL communicator. Its operations are ordered on the current stream, and return before they run.

    A failure of NCCL itself is a `DistBackendError`. Any other error means that the arguments were refused.
    """

    @property
    def collectives(self) -> Collectives: ...

    @property
    def native(self) -> c10d.Backend | None:
        """Torch's backend object, if there is one, for code that asks the group for it."""

    def connect(self) -> None:
        """Block until all ranks have connected. Nothing can wake it."""

    def exchange(self, transfers: Sequence[NcclTransfer]) -> None:
        """Queue sends and receives as one NCCL group, so that they make progress together."""

    def abort(self) -> None:
        """Release the queued operations, which leave garbage. It waits for the process's other NCCL kernels."""

    def close(self) -> None:
        """Free it, once its operations have ended or it has been aborted."""


class SingleRankCommunicator(Collectives):
    """Stands for the communicator of a group of one rank. A real one takes tens of MiB of GPU memory or more."""

    native = None

    def __init__(self) -> None:
        super().__init__(0, 1)

    @property
    def collectives(self) -> Collectives:
        return self

    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> None:
        for tensor in tensors:
            _scale(tensor, opts.reduceOp)

    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> None:
        _scale(tensors[0], opts.reduceOp)

    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> None:
        pass

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions) -> None:
        self._require(outputs[0], inputs[0])
        copy_elements(outputs[0][0], inputs[0])

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> None:
        self._require(inputs[0], outputs[0])
        copy_elements(outputs[0], inputs[0][0])
        _scale(outputs[0], opts.reduceOp)

    def _exchange(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor]) -> None:
        copy_elements(receives[0], sends[0])

    def exchange(self, transfers: Sequence[NcclTransfer]) -> None:
        sent = [transfer.tensor for transfer in transfers if transfer.is_send]
        received = [transfer.tensor for transfer in transfers if not transfer.is_send]
        if [(tensor.dtype, tensor.numel()) for tensor in sent] != [
            (tensor.dtype, tensor.numel()) for tensor in received
        ]:
            raise ValueError("On NCCL, a rank's sends to itself need matching receives in the same batch_isend_irecv.")
        for target, source in zip(received, sent, strict=True):
            copy_elements(target, source)

    def connect(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass


def _scale(tensor: Tensor, op: dist.ReduceOp) -> None:
    """Over one rank every reduction is the identity, except NCCL's sum with a factor."""
    _, factor = cast(tuple[object, float | Tensor | None], op.__getstate__())
    if factor is not None:
        tensor.data.mul_(factor)
