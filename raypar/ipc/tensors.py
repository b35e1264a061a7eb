"""A CPU tensor's bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from raypar.ipc.segments import AnyBytes, prefer_huge_pages

HUGE_BYTES = 4 << 20


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A strided tensor's values: its own memory if that holds just them, and otherwise a copy on the CPU."""
    require_storage(tensor)
    wait_for_copy(tensor)
    return memory_of(tensor if tensor.is_cpu and is_plain(tensor) else flat_bytes(tensor.cpu()))


def wait_for_copy(tensor: torch.Tensor) -> None:
    """Wait for the GPU's stream if the tensor is pinned.

    A GPU may still be filling a pinned tensor, after `to("cpu", non_blocking=True)`.
    """
    if torch.cuda.is_initialized() and tensor.is_cpu and tensor.is_pinned():
        torch.cuda.current_stream().synchronize()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is its elements, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is plain or sparse, and otherwise a copy."""
    if tensor.layout is not torch.strided or is_plain(tensor):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def require_storage(tensor: torch.Tensor) -> None:
    """Raise if the tensor's storage is too short for it.

    Reading a view beyond the end of its storage would crash the process.
    """
    if tensor.numel() == 0:
        return
    last = tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    if (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's memory has been freed, as FSDP does between passes")


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a contiguous tensor, or such a copy of any other."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def memory_of(data: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor. `numpy()` would forbid resizing its storage for ever, which FSDP needs."""
    if data.numel() == 0:
        return memoryview(bytearray())
    array = AnyBytes.from_address(data.data_ptr())
    array.owner = data  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[: data.nbytes]


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor that is quick to fill. For a large one, page faults would take longer than the copy."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_BYTES:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def filled(data: Any, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """Make a tensor from a copy of raw bytes. `dtype` is the name of one of torch's."""
    tensor = empty(shape, getattr(torch, dtype))
    memory_of(tensor)[:] = memoryview(data).cast("B")
    return tensor
