"""Torch's settings for this thread, which outlast the code that changes them."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Modes(NamedTuple):
    grad: bool
    autocast: bool
    autocast_dtype: torch.dtype
    default_dtype: torch.dtype
    default_device: torch.device | None


def read_modes(device_type: str) -> Modes:
    chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return Modes(
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device_type),
        torch.get_autocast_dtype(device_type),
        torch.get_default_dtype(),
        chosen and chosen.device,
    )


def restore_modes(modes: Modes, device_type: str) -> None:
    """After a call that did not end, and so may not have left its `with` blocks."""
    torch.set_grad_enabled(modes.grad)
    torch.set_autocast_enabled(device_type, modes.autocast)
    torch.set_autocast_dtype(device_type, modes.autocast_dtype)
    torch.set_default_dtype(modes.default_dtype)
    if read_modes(device_type).default_device != modes.default_device:
        torch.set_default_device(modes.default_device)
    if not modes.autocast:
        # While torch counts an open autocast block, it keeps its copies of weights, however they have changed.
        for _ in range(torch.autocast_increment_nesting()):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
