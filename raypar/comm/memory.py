"""A CPU tensor's bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from raypar.comm.segments import AnyBytes, prefer_huge_pages

HUGE_BYTES = 4 << 20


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
    tensor = empty(shape, getattr(torch, dtype))
    if type(data) is bytes and len(data) == tensor.nbytes:
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    else:
        memory_of(tensor)[:] = memoryview(data).cast("B")
    return tensor


def view_of(data: memoryview, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """A tensor on memory that may only be read."""
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)
