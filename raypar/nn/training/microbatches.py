"""Cutting a pipeline's batch by rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.patches.torch_internals import pytree
from raypar.rows.batches import Batch, is_ambiguous, is_plainly_fields
from raypar.rows.columns import Fields
from raypar.rows.media import ragged_fields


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
        return [cut(item, 1)[0] if isinstance(item, Mapping) else item for item in batch]
    bounds = share_bounds(rows_of(batch), count)
    if not isinstance(batch, Mapping):
        return [map_tensors(batch, itemgetter(slice(*rows))) for rows in bounds]
    settings = {name: value for name, value in batch.items() if _is_setting(value)}
    by_rows = Batch({"batch": {name: batch[name] for name in batch.keys() - settings}}, 1)
    parts = (settings | by_rows.cut(*rows)["batch"] for rows in bounds)
    return [{name: part[name] for name in batch if part[name] is not None} for part in parts]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to a tensor, or to each within tuples, lists and dicts."""
    return pytree.tree_map_only(Tensor, change, dict(batch) if isinstance(batch, Mapping) else batch)


def rows_of(batch: Any) -> int:
    """Return the number of rows in a batch, or raise if it is none."""
    if isinstance(batch, Mapping):
        ragged = ragged_fields(batch)
        batch = {name: value for name, value in batch.items() if name not in ragged and not _is_setting(value)}
        # A detector's labels are a list with a dict for each image.
        batch |= {name: torch.empty(len(value)) for name, value in batch.items() if _holds_dicts(value)}
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]
    if (
        not all(isinstance(value, Tensor) and value.ndim for value in values)
        or len({len(value) for value in values}) != 1
    ):
        forms = [list(value.shape) if isinstance(value, Tensor) else type(value).__name__ for value in values]
        found = dict(zip(batch, forms, strict=True)) if isinstance(batch, Mapping) else forms
        raise UsageError(f"A batch is a tensor, or a tuple or dict of tensors with equal numbers of rows, not {found}.")
    return len(next(iter(values)))


def _is_setting(value: Any) -> bool:
    """Whether a batch's field holds for all its rows, as `interpolate_pos_encoding=True` does."""
    return isinstance(value, int | float | str | None)


def _holds_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, Mapping) for row in value)
