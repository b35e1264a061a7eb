"""A CPU tensor's bytes."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from raypar.ipc.segments import AnyBytes, prefer_huge_pages

SMALL_BYTES = 4096
HUGE_BYTES = 4 << 20
# All addresses from 1. A copy to or from a slice of it takes a quarter of the time of one through ctypes.
_ALL = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(1)).cast("B")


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
    memory_of(tensor)[:] = memoryview(data).cast("B")
    return tensor


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are simply the bytes at its address."""
    strided = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return strided and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def form(tensor: torch.Tensor) -> tuple[bytes, str] | None:
    """The arguments from which `small` makes a copy, if the tensor is small and has nothing but its values."""
    if not tensor.is_cpu or tensor.requires_grad or tensor.__dict__:
        return None
    try:
        start, (size, kind) = tensor.data_ptr() - 1, _kind(tensor.dtype, tensor.shape)
    except RuntimeError:  # It is sparse or nested.
        return None
    if not size or start < 0 or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return _ALL[start : start + size].tobytes(), kind


def small(data: bytes, kind: str) -> torch.Tensor:
    pattern, size = _pattern(kind)
    tensor = torch.empty_like(pattern)  # Torch takes half as long over this as over `empty`.
    start = tensor.data_ptr() - 1
    _ALL[start : start + size] = data
    return tensor


def read_into(target: memoryview, tensor: torch.Tensor) -> None:
    """Copy the bytes of a dense tensor of the target's size."""
    start = tensor.data_ptr() - 1
    target[:] = _ALL[start : start + len(target)]


def view_of(data: memoryview, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """A tensor on memory that may only be read."""
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)


@functools.lru_cache(maxsize=256)
def _kind(dtype: torch.dtype, shape: torch.Size) -> tuple[int, str]:
    """The size of such a tensor, or 0 if it is not small and plain, and its description."""
    name, size = str(dtype).removeprefix("torch."), shape.numel() * dtype.itemsize
    is_plain = not (dtype.is_complex or name.startswith("q"))  # Those may be conjugated, or have a scale.
    return size * (is_plain and size <= SMALL_BYTES), " ".join((name, *map(str, shape)))


@functools.lru_cache(maxsize=256)
def _pattern(kind: str) -> tuple[torch.Tensor, int]:
    dtype, *shape = kind.split()
    tensor = torch.empty([*map(int, shape)], dtype=getattr(torch, dtype), device="cpu")
    return tensor, tensor.nbytes
