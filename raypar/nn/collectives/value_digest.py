"""A checksum of any Python value. Equal values have equal digests in any process, which their pickles do not."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Hashable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from raypar.ipc.tensors import bytes_of
from raypar.patches.torch_internals import local_part


def digest_of(value: Any, names: Mapping[int, Hashable] | None = None) -> int:
    """Return a checksum of a value and all that it holds. An object whose id is in `names` counts by its name alone."""
    known = dict(names or {})

    def visit(value: Any) -> int:
        if id(value) in known:
            return zlib.crc32(repr(known[id(value)]).encode())
        if isinstance(value, Tensor):
            return zlib.crc32(bytes_of(local_part(value).to_dense()))
        if isinstance(value, type | ModuleType):
            return zlib.crc32(value.__name__.encode())
        if isinstance(value, str | bytes | int | float) or value is None:
            return zlib.crc32(repr(value).encode())
        known[id(value)] = "itself"  # It may be among its own parts.
        digests = [visit(part) for part in _parts_of(value)]
        del known[id(value)]
        return zlib.crc32(repr(sorted(digests) if isinstance(value, Mapping | set | frozenset) else digests).encode())

    return visit(value)


def _parts_of(value: Any) -> Any:
    """Return what a container, a function or any other object is made of."""
    match value:
        case Mapping():
            return value.items()
        case list() | tuple() | set() | frozenset():
            return value
        case FunctionType():
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case CellType():
            return () if value == CellType() else [value.cell_contents]
        case MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
    reduced = value.__reduce_ex__(4)
    parts = [reduced] if isinstance(reduced, str) else reduced[1:]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
