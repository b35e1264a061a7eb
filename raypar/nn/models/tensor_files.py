"""Reading slices of tensors from safetensors files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from raypar.errors import CheckpointError
from raypar.nn.shards.inventory import LocalShard

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
READ_BYTES = 8 << 20  # The file is mapped anew for each such part, since pages that were read count as memory in use.


class TensorFiles:
    """A model's safetensors files. `homes` has the file of each key."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.homes = {key: path for path in paths for key in open_file(path).keys()}  # noqa: SIM118

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._slices(key).get_shape())

    def dtype(self, key: str) -> torch.dtype:
        none: torch.Tensor = self._slices(key)[:0] if self.shape(key) else self.whole(key)
        return none.dtype

    def whole(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = open_file(self.homes[key]).get_tensor(key)
        return tensor

    def are_equal(self, first: str, second: str) -> bool:
        """Compare two stored tensors, a part at a time."""
        shape = self.shape(first)
        if first == second or shape != self.shape(second):
            return first == second
        if not shape:
            return torch.equal(self.whole(first), self.whole(second))
        step = _rows_at_once(shape, 4)
        parts = ((slice(at, min(at + step, shape[0])),) for at in range(0, shape[0], step))
        return all(torch.equal(self._slices(first)[part], self._slices(second)[part]) for part in parts)

    def read(self, key: str, held: LocalShard) -> None:
        """Fill a rank's tensor with its blocks of the stored one."""
        shape = self.shape(key)
        if shape != held.shape:
            raise CheckpointError(
                f"{key} is {list(shape)} in {self.homes[key]}, but the config makes it {list(held.shape)}."
            )
        for offsets, data in held.blocks():
            if not data.ndim:
                data.copy_(self.whole(key))
                continue
            rest = [slice(start, start + size) for start, size in zip(offsets[1:], data.shape[1:], strict=True)]
            step = _rows_at_once(shape, data.itemsize)
            for at in range(0, len(data), step):
                part = data[at : at + step]
                part.copy_(self._slices(key)[slice(offsets[0] + at, offsets[0] + at + len(part)), *rest])

    def _slices(self, key: str) -> Any:
        return open_file(self.homes[key]).get_slice(key)


def _rows_at_once(shape: tuple[int, ...], itemsize: int) -> int:
    return max(1, READ_BYTES // max(1, torch.Size(shape[1:]).numel() * itemsize))


def open_file(path: str) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "pt")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} is damaged or incomplete: {error}. Download or export it again.") from None
