"""A communicator on CuPy's NCCL, reached through Ray collective. It works on torch's memory and streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from cupy.cuda import nccl
from torch import Tensor

from raypar.comm.collectives import copy_elements
from raypar.comm.cuda import runtime
from raypar.comm.cuda.communicator import NcclTransfer
from raypar.comm.ray_collective import ThroughRay
from raypar.comm.signatures import reduction

UNIQUE_ID = "id"


class CupyCommunicator:
    """A `Communicator` whose collectives go through Ray collective to CuPy's NCCL."""

    native = None

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._device = device
        self._handle: nccl.NcclCommunicator | None = None

    def connect(self) -> None:
        if self._rank == 0:
            self._store.set(UNIQUE_ID, nccl.get_unique_id())
        with _backend_errors():
            self._handle = nccl.NcclCommunicator(self._size, self._store.get(UNIQUE_ID), self._rank)
        self.collectives = ThroughRay(self._rank, self._size, CupyCarrier(self._handle, self._size, self._device))

    def exchange(self, transfers: Sequence[NcclTransfer]) -> None:
        self.collectives.transfer(transfers)

    def abort(self) -> None:
        if self._handle is not None:
            self._handle.abort()

    def close(self) -> None:
        if self._handle is not None:
            self.collectives.close()
            self._handle.destroy()  # After an abort, this does nothing.
        with contextlib.suppress(RuntimeError):  # The rank that serves the store may be gone.
            self._store.delete_key(UNIQUE_ID)


class CupyCarrier:
    """Carries a Ray collective group. Whatever is only moved, and not reduced, goes as bytes."""

    def __init__(self, handle: nccl.NcclCommunicator, size: int, device: torch.device) -> None:
        self._handle = handle
        self._size = size
        self._device = device

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp) -> None:
        at = _address(tensor)
        how = _arithmetic(tensor, op)
        with _backend_errors():
            self._handle.allReduce(at, at, tensor.numel(), *how, self._stream())

    def reduce(self, tensor: Tensor, root: int, op: dist.ReduceOp) -> None:
        at = _address(tensor)
        how = _arithmetic(tensor, op)
        with _backend_errors():
            self._handle.reduce(at, at, tensor.numel(), *how, root, self._stream())

    def broadcast(self, tensor: Tensor, root: int) -> None:
        at = _address(tensor)
        with _backend_errors():
            self._handle.broadcast(at, at, tensor.nbytes, nccl.NCCL_UINT8, root, self._stream())

    def all_gather(self, outputs: list[Tensor], input: Tensor) -> None:
        input = input.contiguous()
        if len({output.nbytes for output in outputs}) > 1:
            addresses = [_address(output) for output in outputs]
            with self.batch():
                for root, (output, at) in enumerate(zip(outputs, addresses, strict=True)):
                    self._handle.broadcast(_address(input), at, output.nbytes, nccl.NCCL_UINT8, root, self._stream())
            return
        staged = None if _adjacent(outputs) else input.new_empty(self._size, input.numel())
        at = _address(outputs[0] if staged is None else staged)
        with _backend_errors():
            self._handle.allGather(_address(input), at, input.nbytes, nccl.NCCL_UINT8, self._stream())
        if staged is not None:
            for output, row in zip(outputs, staged, strict=True):
                copy_elements(output, row)

    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: dist.ReduceOp) -> None:
        at = _address(output)
        how = _arithmetic(output, op)
        if len({tensor.nbytes for tensor in inputs}) > 1:
            inputs = [tensor.contiguous() for tensor in inputs]
            with self.batch():
                for root, input in enumerate(inputs):
                    self._handle.reduce(_address(input), at, input.numel(), *how, root, self._stream())
            return
        whole = inputs[0] if _adjacent(inputs) else torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        with _backend_errors():
            self._handle.reduceScatter(_address(whole), at, output.numel(), *how, self._stream())

    def send(self, tensor: Tensor, peer: int) -> None:
        self._handle.send(_address(tensor), tensor.nbytes, nccl.NCCL_UINT8, peer, self._stream())

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._handle.recv(_address(tensor), tensor.nbytes, nccl.NCCL_UINT8, peer, self._stream())

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        with _backend_errors():
            nccl.groupStart()
            try:
                yield
            finally:
                nccl.groupEnd()

    def _stream(self) -> int:
        return int(runtime.current_stream(self._device).cuda_stream)


@contextlib.contextmanager
def _backend_errors() -> Iterator[None]:
    """Raise CuPy's NCCL errors as torch's."""
    try:
        yield
    except nccl.NcclError as error:
        raise dist.DistBackendError(str(error)) from None


def _arithmetic(tensor: Tensor, op: dist.ReduceOp) -> tuple[int, int]:
    """NCCL's numbers for the tensor's type and for the reduction."""
    name = reduction(op).upper()
    kind = str(tensor.dtype).removeprefix("torch.").upper()
    if tensor.dtype is torch.bool:
        name = {"SUM": "MAX", "PRODUCT": "MIN"}.get(name, name)
        kind = "UINT8"
    try:
        return getattr(nccl, f"NCCL_{kind}"), getattr(nccl, f"NCCL_{name.replace('PRODUCT', 'PROD')}")
    except AttributeError:
        raise ValueError(f"NCCL cannot reduce {tensor.dtype} by {name}.") from None


def _address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError("NCCL needs contiguous tensors. Call .contiguous() first.")
    return tensor.data_ptr()


def _adjacent(parts: list[Tensor]) -> bool:
    """Whether parts of one size lie end to end, so that NCCL can use them as they are."""
    start = parts[0].data_ptr()
    return all(part.is_contiguous() and part.data_ptr() == start + i * part.nbytes for i, part in enumerate(parts))
