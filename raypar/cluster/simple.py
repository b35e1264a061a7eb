"""A few atoms and small tensors as plain bytes. This is several times as quick as the full pickler."""

from __future__ import annotations

import functools
import sys
from pickle import PickleBuffer, dumps, loads
from typing import Any

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
MOST_TENSOR_BYTES = 4096
_WITH_TENSORS = b"T"  # After the pickle's own end.
_HOLE = PickleBuffer(bytearray())  # Unpickling fills each from a list, and need not look up a function to do it.


class NotSimple(Exception):
    pass


def encode(value: Any) -> bytes:
    if type(value) in ATOMS:
        return dumps(value, 5)
    forms: list[Any] = []
    outline = _outline(value, set(), forms)
    if not forms:
        return dumps(outline, 5)
    return dumps((None if outline is _HOLE else dumps(outline, 5, buffer_callback=_left_out), forms), 5) + _WITH_TENSORS


def decode(data: bytes) -> Any:
    if data[-1] != _WITH_TENSORS[0]:
        return loads(data)
    (outline, forms), small = loads(data), memory().small
    return loads(outline, buffers=[small(*each) for each in forms]) if outline else small(*forms[0])


@functools.cache
def memory() -> Any:
    """Torch is imported only when a tensor travels."""
    from raypar.comm import memory

    return memory


def _outline(value: Any, seen: set[int], forms: list[Any]) -> Any:
    """A copy of a container or tensor with a hole for each tensor, whose form is added to `forms`."""
    kind = type(value)
    if id(value) in seen or len(seen) > 16:
        raise NotSimple
    seen.add(id(value))
    if kind is tuple or kind is list:
        if len(value) <= 64:
            parts = []
            for each in value:
                parts.append(each if type(each) in ATOMS else _outline(each, seen, forms))
            return tuple(parts) if kind is tuple else parts
    elif kind is dict:
        if len(value) <= 64 and ATOMS.issuperset(map(type, value)):
            return {key: each if type(each) in ATOMS else _outline(each, seen, forms) for key, each in value.items()}
    elif kind is getattr(sys.modules.get("torch"), "Tensor", None) and (form := memory().form(value, MOST_TENSOR_BYTES)):
        forms.append(form)
        return _HOLE
    raise NotSimple


def _left_out(buffer: PickleBuffer) -> None:
    pass
