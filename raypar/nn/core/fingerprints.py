"""A few numbers by which ranks can tell whether their tensors agree, without sending them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from raypar.comm.records import digest
from raypar.ipc.tensors import flat_bytes

SAMPLE = 1 << 14  # The most elements that a sketch reads.
ROUNDING = 1e-2  # Relative. A GPU's kernels need not give equal bits for equal inputs.
SKETCH_SIZE = 5


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Of their bits, since a sum of floats depends on the number of threads. It waits for a GPU once."""

    def sums(tensor: Tensor) -> Tensor:
        words = flat_bytes(tensor).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
        return torch.stack([part.sum() for part in words.split(1 << 22)])

    return [digest(str(numbers)) for numbers in read_together([sums(tensor) for tensor in tensors])]


def read_together(vectors: Sequence[Tensor]) -> list[list[Any]]:
    """`tolist()` of each, with one wait for each device."""
    devices = {vector.device for vector in vectors}
    numbers = {at: iter(torch.cat([each for each in vectors if each.device == at]).tolist()) for at in devices}
    return [list(itertools.islice(numbers[vector.device], len(vector))) for vector in vectors]


def sketch(tensor: Tensor) -> Tensor:
    """How much rounding may change the rest, and four weighted sums of a sample. It does not wait for a GPU."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: flat.numel() // SAMPLE + 1]
    values = (sample.abs() if sample.is_complex() else sample).double().nan_to_num(0, 0, 0)
    places = torch.arange(len(values) * (SKETCH_SIZE - 1), dtype=torch.float64, device=values.device)
    weights = (places * places % 1009 - 504).view(SKETCH_SIZE - 1, -1) + 0.5  # No pattern, and exact for integers.
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    tolerance = torch.linalg.vector_norm(values) * (0 if is_exact else 300 * ROUNDING)  # 300 is a typical weight.
    return torch.cat([tolerance[None], (weights * values).sum(1)])


def are_alike(first: list[float], second: list[float]) -> bool:
    """Whether two sketches may be of one tensor, up to rounding."""
    return all(abs(a - b) <= first[0] + 1e-12 * abs(a) for a, b in zip(first[1:], second[1:], strict=True))
