"""Cutting a pipeline's batch by rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds


class Microbatch(NamedTuple):
    on_device: Any
    on_host: Any = None  # For a language model: the same, for decisions that would else wait for the device.
    is_filler: bool = False  # It counts for nothing, and runs so that this rank's experts serve other replicas.


def cut(batch: Any, count: int) -> list[Any]:
    """A list is taken to be cut already."""
    if isinstance(batch, list):
        for each in batch:
            rows_of(each)
        return batch
    return [map_tensors(batch, itemgetter(slice(*rows))) for rows in share_bounds(rows_of(batch), count)]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, Mapping):
        return {name: change(each) for name, each in batch.items()}
    return tuple(map(change, batch)) if isinstance(batch, tuple) else change(batch)


def rows_of(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]
    if not all(isinstance(each, Tensor) and each.ndim for each in values) or len({len(each) for each in values}) != 1:
        found = [list(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values]
        raise UsageError(f"A batch is a tensor, or a tuple or dict of tensors with equal numbers of rows, not {found}.")
    return len(next(iter(values)))
