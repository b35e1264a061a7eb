"""The few things that the NCCL backend asks of CUDA itself."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from raypar.patches import torch_internals

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.current_stream`, which takes 8 µs, in under one."""
    return _stream_of(torch_internals.current_stream_handle(device.index), device)


@functools.lru_cache(maxsize=256)
def _stream_of(handle: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


def allow_polling_during_capture() -> None:
    """Let this thread query events while another captures a CUDA graph. By default that spoils the capture."""
    ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def raise_sticky_error(device: torch.device) -> None:
    """Raise if this process's CUDA context is broken.

    After an illegal address or a failed assertion on the device, every CUDA call fails until the process ends.
    """
    torch.cuda.current_stream(device).query()


def future_after(stream: torch.cuda.Stream, outputs: Sequence[Tensor]) -> torch.futures.Future[list[Tensor]]:
    """A future whose users' streams wait for all that is now queued on `stream`."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[stream.device])
    with torch.cuda.stream(stream):
        future.set_result(list(outputs))
    return future
