"""Which sample each image or video belongs to, in a processor's batch that has laid them end to end.

The text says so: it has placeholder tokens for each of a sample's images, as many as the image has features.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypar.errors import UsageError
from raypar.rows.columns import ColumnKind, is_array

LEAST_TOKENS = 4  # For an item.


class _Medium(NamedTuple):
    """The names that transformers' processors give to the fields of images, or of videos."""

    values: str
    grid: str  # Each one's size in patches. With that, `values` has a row for each patch.
    others: tuple[str, ...]  # These have a row for each image or video.
    token_type: int


_MEDIA = (
    _Medium("pixel_values", "image_grid_thw", ("image_sizes", "pixel_attention_mask", "image_position_ids"), 1),
    _Medium("pixel_values_videos", "video_grid_thw", ("second_per_grid_ts", "video_second_per_grid"), 2),
)


class RaggedColumn:
    """A column in which each sample has any number of rows, which begin at its offset."""

    def __init__(self, values: Any, offsets: list[int]) -> None:
        self._values = values
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def cut(self, start: int, stop: int) -> Any:
        """A share with no images has None, which is what a model takes for that."""
        first, end = self._offsets[start], self._offsets[stop]
        return self._values[first:end] if first < end else None


RAGGED = ColumnKind(RaggedColumn.cut, list)


def ragged_fields(fields: Mapping[Any, Any]) -> dict[str, RaggedColumn]:
    """Return those of a batch's fields that have a row for each image or patch, and not for each sample."""
    found: dict[str, RaggedColumn] = {}
    for medium in _MEDIA if getattr(fields.get("input_ids"), "ndim", 0) == 2 else ():
        values, grid = fields.get(medium.values), fields.get(medium.grid)
        if not is_array(values) or values is None:
            continue
        samples, sizes = (
            len(fields["input_ids"]),
            np.ones(len(values), np.int64) if grid is None else _array(grid).prod(1),
        )
        if values.ndim > 4 and len(values) == samples and "image_sizes" not in fields:  # It is padded for each sample.
            continue
        types = fields.get("mm_token_type_ids")
        placeholders = _longest_run(fields) if types is None else _array(types) == medium.token_type
        # With a row for each sample, the model may have no placeholders at all, as BLIP has none.
        is_by_sample = types is None and len(sizes) == samples and not _are_whole_items(placeholders, sizes)
        if is_by_sample or (firsts := _first_items(placeholders, sizes)) is None:
            if len(sizes) != samples:
                raise UsageError(
                    f"{medium.values} has {len(sizes)} items for {samples} samples, and input_ids does not show whose each "
                    "is. Call the processor with return_mm_token_type_ids=True, or on each share by itself."
                )
            firsts = list(range(samples + 1))
        found[medium.values] = RaggedColumn(values, np.r_[0, sizes.cumsum()][firsts].tolist())
        by_item = [name for name in (medium.grid, *medium.others) if fields.get(name) is not None]
        found |= {name: RaggedColumn(fields[name], firsts) for name in by_item if len(fields[name]) == len(sizes)}
    return found


def _longest_run(fields: Mapping[Any, Any]) -> NDArray[np.bool_]:
    """Mark the token that is repeated most often in a row, wherever it comes."""
    ids = _array(fields["input_ids"])
    mask = fields.get("attention_mask")
    is_real = _array(mask) != 0 if mask is not None and mask.shape == ids.shape else np.ones(ids.shape, bool)
    runs = [
        (len(list(run)), token)
        for row, real in zip(ids, is_real, strict=True)
        for token, run in itertools.groupby(row[real])
    ]
    length, token = max(runs, default=(0, 0))
    return (ids == token) & is_real & (length > 1)  # type: ignore[no-any-return]


def _are_whole_items(placeholders: NDArray[np.bool_], sizes: NDArray[np.int64]) -> bool:
    """Whether each run of these tokens stands for a whole number of items, with several tokens for each."""
    runs = [len(list(run)) for row in placeholders for is_marked, run in itertools.groupby(row) if is_marked]
    tokens = sum(runs)
    is_enough = tokens >= LEAST_TOKENS * len(sizes) and not (sizes * tokens % sizes.sum()).any()
    return is_enough and bool(np.isin(np.cumsum(runs) * sizes.sum(), sizes.cumsum() * tokens).all())


def _first_items(placeholders: NDArray[np.bool_], sizes: NDArray[np.int64]) -> list[int] | None:
    """Return the number of each sample's first item, and then of all; or None if the placeholders do not fit the items."""
    tokens, ends = np.r_[0, placeholders.sum(1).cumsum()], np.r_[0, sizes.cumsum()]
    runs = np.r_[0, (np.diff(placeholders.astype(int), prepend=0) == 1).sum(1).cumsum()]
    if runs[-1] == len(sizes):
        return runs.tolist()  # type: ignore[no-any-return]
    firsts = np.searchsorted(ends * tokens[-1], tokens * ends[-1])
    return firsts.tolist() if tokens[-1] and (ends[firsts] * tokens[-1] == tokens * ends[-1]).all() else None


def _array(value: Any) -> NDArray[Any]:
    return np.asarray(value.cpu() if hasattr(value, "cpu") else value)
