"""Keeping numpy arrays that share memory, with one another or with tensors, that way. Pickle would copy each."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from raypar.worker.state.chunks import bytes_in


class Anchors:
    """Choose the one array to store for each piece of numpy's memory. Whatever lies within it is stored as a view."""

    def __init__(self, objects: Iterable[Any], named: Container[int]) -> None:
        by_owner = defaultdict(list)
        for candidate in filter(is_ordinary, objects):
            by_owner[id(owner_of(candidate))].append(candidate)
        chosen = []
        for arrays in by_owner.values():
            if type(owner := owner_of(arrays[0])) is np.ndarray:
                is_shared = len(arrays) > 1 or id(owner) in named
                dense = [array for array in ([owner, *arrays] if is_shared else arrays) if array.flags.forc]
                chosen += sorted(dense, key=lambda array: (id(array) in named, array.nbytes, array is owner))[-1:]
        self._arrays = sorted(chosen, key=byte_bounds)
        self._bounds = list(map(byte_bounds, self._arrays))

    def around(self, start: int, stop: int) -> Any:
        """The anchor that has these addresses, or None."""
        at = bisect.bisect(self._bounds, start, key=lambda bounds: bounds[0]) - 1
        return self._arrays[at] if at >= 0 and stop <= self._bounds[at][1] else None

    def reduced(self, array: Any) -> Any:
        """How to pickle an array as a view, or NotImplemented."""
        owner = owner_of(array)
        anchor = owner if isinstance(owner, Tensor) else self.around(*byte_bounds(array))
        if anchor is None or anchor is array:
            return NotImplemented
        offset = array.ctypes.data - bytes_of(anchor).ctypes.data
        return _array_in, (anchor, array.shape, array.dtype, offset, array.strides)


def is_ordinary(value: Any) -> bool:
    """Whether this is a writable numpy array of numbers."""
    return type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject and value.size > 0


def owner_of(array: Any) -> Any:
    """Follow an array's bases to the array or tensor that owns its memory."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray | Tensor):
        array = array.base
    return array


def bytes_of(anchor: Any) -> Any:
    return (
        bytes_in(anchor.untyped_storage()).numpy() if isinstance(anchor, Tensor) else anchor.ravel("K").view(np.uint8)
    )


def tensor_in(anchor: Any, start: int, size: int) -> Tensor:
    return torch.from_numpy(bytes_of(anchor)[start : start + size])


def _array_in(anchor: Any, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, bytes_of(anchor), offset, strides)
