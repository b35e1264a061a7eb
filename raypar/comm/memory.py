"""A CPU tensor's bytes."""

from __future__ import annotations

import ctypes

import torch


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a contiguous tensor, or such a copy of any other."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def memory_of(data: torch.Tensor) -> memoryview:
    """The memory of a flat uint8 tensor. `numpy()` would forbid resizing its storage for ever, which FSDP needs."""
    if data.numel() == 0:
        return memoryview(bytearray())
    # One array type for all sizes: ctypes keeps every type that it has made.
    array = _ANY_SIZE.from_address(data.data_ptr())
    array.owner = data  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[: data.numel()]


_ANY_SIZE = ctypes.c_ubyte * 2**46
