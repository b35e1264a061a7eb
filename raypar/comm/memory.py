"""A CPU tensor's bytes."""

from __future__ import annotations

import torch

from raypar.comm.segments import AnyBytes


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
