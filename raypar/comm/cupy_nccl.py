"""CuPy's NCCL as the carrier of a Ray collective group. It works on torch's memory and torch's current stream."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from raypar.comm.generation import Generation
from raypar.comm.store import GenerationStore
from raypar.errors import UsageError


def cupy_problem(installed: Iterable[str], torch_cuda: str | None) -> str | None:
    """What is wrong with these installed distributions for a torch built on this CUDA, if anything is."""
    major = (torch_cuda or "").partition(".")[0]
    found = sorted(
        {name.lower().replace("_", "-") for name in installed if re.fullmatch(r"cupy([-_]cuda\d+x?)?", name.lower())}
    )
    remedy = f"pip install 'raypar[cuda{major}]'"
    if not major:
        return "Ray collective on GPUs needs a CUDA build of torch."
    if not found:
        return f"Ray collective on GPUs needs CuPy, which is missing. On every node: {remedy}"
    if wrong := [name for name in found if name != "cupy" and not name.startswith(f"cupy-cuda{major}")]:
        return f"{wrong[0]} does not match torch's CUDA {torch_cuda}. Uninstall it, then: {remedy}"
    return None


def require_cupy() -> None:
    import importlib.metadata

    installed = (each.name for each in importlib.metadata.distributions())
    if problem := cupy_problem(installed, torch.version.cuda):
        raise UsageError(problem)


class CupyCarrier:
    """One communicator for the group's collectives, and one for each pair that exchanges messages by itself."""

    def __init__(self, generation: Generation, store: GenerationStore, rank: int, size: int) -> None:
        from cupy.cuda import nccl

        self._nccl, self._generation, self._store, self._rank, self._size = nccl, generation, store, rank, size
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._batch: list[tuple[str, Tensor, int]] | None = None

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        at = _address(tensor)
        self._everyone().allReduce(at, at, tensor.numel(), *self._arithmetic(tensor, op), _stream())

    def reduce(self, tensor: Tensor, root: int, op: Any) -> None:
        at = _address(tensor)
        self._everyone().reduce(at, at, tensor.numel(), *self._arithmetic(tensor, op), root, _stream())

    def broadcast(self, tensor: Tensor, root: int) -> None:
        at = _address(tensor)
        self._everyone().broadcast(at, at, tensor.nbytes, self._nccl.NCCL_UINT8, root, _stream())

    def all_gather(self, outputs: list[Tensor], input: Tensor) -> None:
        everyone, input, as_bytes = self._everyone(), input.contiguous(), self._nccl.NCCL_UINT8
        if len({each.nbytes for each in outputs}) == 1:
            staged = None if _adjacent(outputs) else input.new_empty(self._size, input.numel())
            everyone.allGather(
                _address(input), _address(outputs[0] if staged is None else staged), input.nbytes, as_bytes, _stream()
            )
            for output, row in () if staged is None else zip(outputs, staged, strict=True):
                output.data.copy_(row.view(output.shape))
            return
        with self._grouped():
            for root, output in enumerate(outputs):
                everyone.broadcast(_address(input), _address(output), output.nbytes, as_bytes, root, _stream())

    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: Any) -> None:
        everyone, how = self._everyone(), self._arithmetic(output, op)
        if len({each.nbytes for each in inputs}) == 1:
            whole = inputs[0] if _adjacent(inputs) else torch.cat([each.detach().reshape(-1) for each in inputs])
            everyone.reduceScatter(_address(whole), _address(output), output.numel(), *how, _stream())
            return
        with self._grouped():
            for root, input in enumerate(inputs):
                everyone.reduce(_address(input), _address(output), input.numel(), *how, root, _stream())

    def send(self, tensor: Tensor, peer: int) -> None:
        self._message("send", tensor.contiguous(), peer)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._message("recv", tensor, peer)

    def barrier(self) -> None:
        self.all_reduce(
            torch.zeros(1, device=self._generation.site.device),
            torch.distributed.ReduceOp(torch.distributed.ReduceOp.SUM),
        )
        torch.cuda.current_stream().synchronize()
        self._generation.check()

    @contextlib.contextmanager
    def batch(self, whole_group: bool) -> Iterator[None]:
        messages = self._batch = list[tuple[str, Tensor, int]]()
        try:
            yield
        finally:
            self._batch = None
        self._exchange(messages, whole_group)

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()

    def _message(self, way: str, tensor: Tensor, peer: int) -> None:
        if self._batch is None:
            self._exchange([(way, tensor, peer)], whole_group=False)
        else:
            self._batch.append((way, tensor, peer))

    def _exchange(self, messages: list[tuple[str, Tensor, int]], whole_group: bool) -> None:
        if whole_group:
            everyone = self._everyone()
            routes = {peer: (everyone, peer) for _, _, peer in messages}
        else:
            # In rising order, so that a ring of ranks that all connect at once cannot wait in a circle.
            peers = sorted({peer for _, _, peer in messages})
            routes = {peer: (self._among(*sorted((peer, self._rank))), int(peer > self._rank)) for peer in peers}
        with self._grouped():
            for way, tensor, peer in messages:
                communicator, index = routes[peer]
                getattr(communicator, way)(_address(tensor), tensor.nbytes, self._nccl.NCCL_UINT8, index, _stream())

    def _everyone(self) -> Any:
        return self._among(*range(self._size))

    def _among(self, *ranks: int) -> Any:
        self._generation.check()
        if ranks not in self._communicators:
            key = f"cupy/{ranks[0]}/{ranks[-1]}/{len(ranks)}"
            if self._rank == ranks[0]:
                self._store.set(key, self._nccl.get_unique_id())
            unique_id = self._store.get(key)
            # Nothing can wake a communicator that is connecting, so begin only when all are known to be here.
            self._store.set(f"{key}/{self._rank}", b"")
            self._store.wait([f"{key}/{rank}" for rank in ranks])

            def connect() -> Any:
                with torch.cuda.device(self._generation.site.device):
                    return self._nccl.NcclCommunicator(len(ranks), unique_id, ranks.index(self._rank))

            self._communicators[ranks] = self._generation.unless_aborted(connect, "NCCL could not connect")
        return self._communicators[ranks]

    def _arithmetic(self, tensor: Tensor, op: Any) -> tuple[int, int]:
        name, kind = op.op.name, str(tensor.dtype).removeprefix("torch.").upper()
        if tensor.dtype is torch.bool:
            name, kind = {"SUM": "MAX", "PRODUCT": "MIN"}.get(name, name), "UINT8"
        try:
            return getattr(self._nccl, f"NCCL_{kind}"), getattr(self._nccl, f"NCCL_{name.replace('PRODUCT', 'PROD')}")
        except AttributeError:
            raise ValueError(f"NCCL cannot reduce {tensor.dtype} by {name}.") from None

    @contextlib.contextmanager
    def _grouped(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()


def _address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError("NCCL needs contiguous tensors. Call .contiguous() first.")
    return tensor.data_ptr()


def _adjacent(parts: list[Tensor]) -> bool:
    """Whether parts of one size lie end to end, so that NCCL can use them as they are."""
    start = parts[0].data_ptr()
    return all(each.is_contiguous() and each.data_ptr() == start + i * each.nbytes for i, each in enumerate(parts))


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)
