"""Torch's settings for this thread, which outlast the code that changes them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from raypar.patches.torch_internals import chosen_default_device

Autocast = tuple[bool, torch.dtype, bool, torch.dtype]  # Whether it is on, and its type: for CPUs, and then for GPUs.


class Modes(NamedTuple):
    """The grad mode, autocast, and the default type and device."""

    grad: bool
    autocast: Autocast
    default_dtype: torch.dtype
    default_device: torch.device | None


def read_modes() -> Modes:
    return Modes(torch.is_grad_enabled(), read_autocast(), torch.get_default_dtype(), chosen_default_device())


def restore_modes(modes: Modes) -> None:
    """Put torch's settings back. After a call that did not end, and so may not have left its `with` blocks."""
    torch.set_grad_enabled(modes.grad)
    write_autocast(modes.autocast)
    torch.set_default_dtype(modes.default_dtype)
    if read_modes().default_device != modes.default_device:
        torch.set_default_device(modes.default_device)
    if True not in modes.autocast:
        # While torch counts an open autocast block, it keeps its copies of weights, however they have changed.
        for _ in range(torch.autocast_increment_nesting()):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def read_autocast() -> Autocast:
    is_on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return is_on("cpu"), dtype("cpu"), is_on("cuda"), dtype("cuda")


def write_autocast(autocast: Autocast) -> None:
    for device_type, (is_on, dtype) in (("cpu", autocast[:2]), ("cuda", autocast[2:])):
        torch.set_autocast_enabled(device_type, is_on)
        torch.set_autocast_dtype(device_type, dtype)


def as_autocast_would(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cast the operands of a matrix product that autocast does not know."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device) or tensors[0].dtype is torch.float64:
        return tensors
    return tuple(tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors)
