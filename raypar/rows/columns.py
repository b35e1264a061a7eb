"""The leaves of a batch: sequences, arrays and tables, each with one entry per row."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Rows(list[Any]):
    """A list that `@raypar.split` takes for the rows of a batch, whatever they look like."""


class Fields(list[Any]):
    """A list that `@raypar.split` takes for the fields of a batch, such as `[inputs, targets]`. Each of them is cut."""


class ColumnKind(NamedTuple):
    """How one type of column is cut and joined."""

    cut: Callable[[Any, int, int], Any]
    join: Callable[[Sequence[Any]], Any]


def kind_of(value: Any) -> ColumnKind | None:
    """How to cut and join `value`, if it has rows."""
    if isinstance(value, Fields):
        return None
    if isinstance(value, list | tuple | range) or is_a(value, "datasets", "Column"):
        return ColumnKind(_slice, lambda parts: [row for part in parts for row in part])
    if is_a(value, "pandas", "DataFrame", "Series"):
        return ColumnKind(lambda table, start, stop: table.iloc[start:stop], sys.modules["pandas"].concat)
    if is_a(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return ColumnKind(_cut_arrow, _join_arrow)
    if is_a(value, "datasets", "Dataset"):
        return ColumnKind(_cut_dataset, lambda parts: sys.modules["datasets"].concatenate_datasets(list(parts)))
    if is_array(value):
        return ColumnKind(_slice, _join_arrays)
    return None


def is_array(value: Any) -> bool:
    """Whether a value has dimensions, as a tensor or an array does. True also for a TensorDict that has a batch size."""
    return (hasattr(type(value), "ndim") or not isinstance(value, Mapping)) and getattr(value, "ndim", 0) > 0


def is_a(value: Any, module: str, *names: str) -> bool:
    """`isinstance` for the classes of a library, without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def _slice(value: Any, start: int, stop: int) -> Any:
    return value[start:stop]


def _cut_arrow(value: Any, start: int, stop: int) -> Any:
    """Return these rows as a copy, since the pickle of a slice has the whole table's memory."""
    arrow = sys.modules["pyarrow"]
    return value.take(arrow.array(range(start, stop), arrow.int64()))


def _join_arrow(parts: Sequence[Any]) -> Any:
    arrow = sys.modules["pyarrow"]
    if isinstance(parts[0], arrow.Table):
        return arrow.concat_tables(parts)
    if isinstance(parts[0], arrow.RecordBatch):
        return arrow.concat_batches(parts)
    if isinstance(parts[0], arrow.ChunkedArray):
        return arrow.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
    return arrow.concat_arrays(parts)


def _cut_dataset(dataset: Any, start: int, stop: int) -> Any:
    """A share in memory, since the dataset's files may be on this node only."""
    table = _cut_arrow(dataset.with_format("arrow")[start:stop], 0, stop - start)
    share = type(dataset)(
        table, dataset.info, dataset.split, fingerprint=f"{dataset._fingerprint[-16:]}-{start}-{stop}"
    )
    if dataset.format["type"] == "custom":
        return share.with_transform(**dataset.format["format_kwargs"], **_chosen_columns(dataset))
    return share.with_format(dataset.format["type"], **dataset.format["format_kwargs"], **_chosen_columns(dataset))


def _chosen_columns(dataset: Any) -> dict[str, Any]:
    return {"columns": dataset._format_columns, "output_all_columns": dataset.format["output_all_columns"]}


def _join_arrays(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        raise ValueError(f"its shapes {[tuple(part.shape) for part in parts]} differ beyond the first dimension")
    if is_a(first, "numpy.ma", "MaskedArray"):
        return sys.modules["numpy.ma"].concatenate(parts)
    if is_a(first, "numpy", "ndarray"):
        return sys.modules["numpy"].concatenate(parts)
    if not hasattr(first, "__torch_function__"):
        raise ValueError(f"it is a {type(first).__name__}")
    import torch

    from raypar.ipc.tensors import empty

    if type(first) is torch.Tensor and all(
        part.dtype == first.dtype and part.layout == torch.strided and not part.requires_grad for part in parts
    ):
        return torch.cat(list(parts), out=empty((sum(map(len, parts)), *first.shape[1:]), first.dtype))
    return torch.cat(list(parts))
