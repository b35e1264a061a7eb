"""Cutting a pipeline's batch by rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.rows.batches import is_ambiguous, is_plainly_fields
from raypar.rows.columns import Fields


class Microbatch(NamedTuple):
    """Some rows of a batch, ready for the model."""

    on_device: Any
    on_host: Any = None  # For a language model: the same, for decisions that would else wait for the device.
    is_filler: bool = False  # It counts for nothing, and runs so that this rank's weights serve other replicas.


def unambiguous(batch: Any) -> Any:
    """Return the batch with its fields in a tuple, or raise if a list could as well be microbatches.

    A DataLoader makes a list of a batch's fields, which would pass for microbatches that have no targets.
    """
    if isinstance(batch, Fields) or (isinstance(batch, list) and is_plainly_fields(batch)):
        return tuple(batch)
    if isinstance(batch, list) and len(batch) > 1 and is_ambiguous(batch):
        raise UsageError(
            f"This list of {len(batch)} tensors could be a batch's fields, or microbatches. Pass tuple(batch) for fields, "
            "as a DataLoader's batch needs, or raypar.Rows(batch) for microbatches."
        )
    return batch


def cut(batch: Any, count: int) -> list[Any]:
    """Cut a batch into `count` microbatches by rows. A list is taken to be cut already."""
    if isinstance(batch, list):
        for item in batch:
            rows_of(item)
        return batch
    return [map_tensors(batch, itemgetter(slice(*rows))) for rows in share_bounds(rows_of(batch), count)]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to a tensor, or to each in a tuple or a dict."""
    if isinstance(batch, Mapping):
        return {name: change(value) for name, value in batch.items()}
    return tuple(map(change, batch)) if isinstance(batch, tuple) else change(batch)


def rows_of(batch: Any) -> int:
    """Return the number of rows in a batch, or raise if it is none."""
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]
    if (
        not all(isinstance(value, Tensor) and value.ndim for value in values)
        or len({len(value) for value in values}) != 1
    ):
        forms = [list(value.shape) if isinstance(value, Tensor) else type(value).__name__ for value in values]
        found = dict(zip(batch, forms, strict=True)) if isinstance(batch, Mapping) else forms
        raise UsageError(f"A batch is a tensor, or a tuple or dict of tensors with equal numbers of rows, not {found}.")
    return len(next(iter(values)))
