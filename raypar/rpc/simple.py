"""A few atoms and small tensors as plain bytes. This is several times as quick as the full pickler."""

from __future__ import annotations

import functools
import sys
from itertools import starmap
from pickle import PickleBuffer, dumps, loads
from typing import Any

from raypar.rpc.segment_pool import INLINE_BYTES

_NUMBERS = frozenset((type(None), bool, int, float, complex))
ATOMS = _NUMBERS | {str, bytes}
_CONTAINERS = frozenset((tuple, list, dict))
_TENSOR, _WITH_TENSORS = b"T", b"W"  # After the pickle's own end.
_HOLE = PickleBuffer(bytearray())  # Unpickling fills each from a list, and need not look up a function to do it.


class NotSimple(Exception):
    pass


def encode(value: Any) -> bytes:
    kind = type(value)
    if kind in ATOMS:
        return dumps(value, 5)
    if kind not in _CONTAINERS:
        return dumps(_form(value), 5) + _TENSOR
    forms: list[Any] = []
    outline = dumps(_outline(value, set(), forms), 5, buffer_callback=_left_out)
    return dumps((outline, forms), 5) + _WITH_TENSORS if forms else outline


def decode(data: bytes) -> Any:
    value, tag = loads(data), data[-1:]
    if tag == _TENSOR:
        return memory().small(*value)
    return loads(value[0], buffers=starmap(memory().small, value[1])) if tag == _WITH_TENSORS else value


@functools.cache
def memory() -> Any:
    """Torch is imported only when a tensor travels."""
    from raypar.ipc import tensors

    return tensors


def _outline(value: Any, seen: set[int], forms: list[Any]) -> Any:
    """A copy with a hole for each tensor, whose form is added to `forms`."""
    kind = type(value)
    if kind in ATOMS:
        if len(value) > INLINE_BYTES:
            raise NotSimple
        return value
    if id(value) in seen or len(seen) > 16:
        raise NotSimple
    seen.add(id(value))
    if kind not in _CONTAINERS:
        forms.append(_form(value))
        return _HOLE
    if len(value) > 64 or (kind is dict and not ATOMS.issuperset(map(type, value))):
        raise NotSimple
    parts = []
    for each in value.values() if kind is dict else value:
        parts.append(each if type(each) in _NUMBERS else _outline(each, seen, forms))
    return dict(zip(value, parts, strict=True)) if kind is dict else kind(parts)


def _form(value: Any) -> Any:
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and (form := memory().form(value)):
        return form
    raise NotSimple


def _left_out(buffer: PickleBuffer) -> None:
    pass
