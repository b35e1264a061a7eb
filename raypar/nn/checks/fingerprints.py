"""A few numbers by which ranks can tell whether their tensors agree, without sending them. Every element counts."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from raypar.ipc.tensors import bytes_of, flat_bytes

# A tensor is folded into so many columns, which are summed. They are primes, so that swapped rows change the sums.
CHECKSUM_COLUMNS = 127
SKETCH_COLUMNS = 4099
ROUNDING = 1e-2  # Relative. A GPU's kernels need not give equal bits for equal inputs.
SKETCH_SIZE = 5


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return a checksum of each tensor's bits. It waits for a GPU once.

    A sum of floats would not do, since that depends on the number of threads.
    """
    return [zlib.crc32(bytes_of(vector)) for vector in _on_host([folded(tensor) for tensor in tensors])]


def folded(tensor: Tensor) -> Tensor:
    """Fold a tensor into at most 2 KiB on its device, which depend on all its bits."""
    data = flat_bytes(tensor)
    if len(data) < 8 * CHECKSUM_COLUMNS:
        return data
    rest = len(data) % (8 * CHECKSUM_COLUMNS)
    body, tail = (data.clone() if data.storage_offset() % 8 else data).split([len(data) - rest, rest])
    return torch.cat([body.view(torch.int64).view(-1, CHECKSUM_COLUMNS).sum(0).view(torch.uint8), tail])


def strongly_folded(tensor: Tensor) -> Tensor:
    """As `folded`, but it also shows a value that has moved by whole rows of the fold. It reads the tensor twice."""
    data = flat_bytes(tensor)
    body = (data.clone() if data.storage_offset() % 8 else data)[: len(data) - len(data) % (8 * CHECKSUM_COLUMNS)]
    if not len(body):
        return data
    rows = body.view(torch.int64).view(-1, CHECKSUM_COLUMNS).sum(1)
    weighted = (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum(0, keepdim=True)
    return torch.cat([folded(data), weighted.view(torch.uint8)])


def strong_checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return checksums that are strong enough for taking one tensor in the place of another. It waits for a GPU once."""
    vectors = _on_host([strongly_folded(tensor) for tensor in tensors])
    return [int.from_bytes(hashlib.blake2b(bytes_of(vector), digest_size=16).digest()) for vector in vectors]


def read_together(vectors: Sequence[Tensor]) -> list[list[Any]]:
    """`tolist()` of each, with one wait for each device."""
    return [vector.tolist() for vector in _on_host(vectors)]


def sketch(tensor: Tensor) -> Tensor:
    """Sum a tensor up in five numbers, by which copies can be compared up to rounding. It does not wait for a GPU.

    The first says how much rounding may change the other four, which are weighted sums.
    """
    flat = (tensor.abs() if tensor.is_complex() else tensor).detach().reshape(-1)
    is_exact = not flat.is_floating_point()
    if len(flat) > SKETCH_COLUMNS:
        body, tail = flat.tensor_split([len(flat) - len(flat) % SKETCH_COLUMNS])
        wide = torch.int64 if is_exact else torch.float32
        flat = torch.cat([body.view(-1, SKETCH_COLUMNS).sum(0, dtype=wide), tail.to(wide)])
    values = flat.double().nan_to_num(0, 0, 0)
    places = torch.arange(len(values) * (SKETCH_SIZE - 1), dtype=torch.float64, device=values.device)
    weights = (places * places % 1009 - 504).view(SKETCH_SIZE - 1, -1) + 0.5  # No pattern, and exact for integers.
    tolerance = torch.linalg.vector_norm(values) * (0 if is_exact else 300 * ROUNDING)  # 300 is a typical weight.
    return torch.cat([tolerance[None], (weights * values).sum(1)])


def are_alike(first: list[float], second: list[float]) -> bool:
    """Whether two sketches may be of one tensor, up to rounding."""
    return all(abs(a - b) <= first[0] + 1e-12 * abs(a) for a, b in zip(first[1:], second[1:], strict=True))


def _on_host(vectors: Sequence[Tensor]) -> list[Tensor]:
    """Copy vectors to the CPU, with one transfer from each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for vector in vectors:
        by_device.setdefault(vector.device, []).append(vector)
    parts = {at: iter(torch.cat(own).cpu().split(list(map(len, own)))) for at, own in by_device.items()}
    return [next(parts[vector.device]) for vector in vectors]
