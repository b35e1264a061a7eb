"""Pickling a function once, for as long as nothing that it captures can have changed."""

from __future__ import annotations

import dis
import os
import pickle
import sys
import weakref
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from raypar.patches import ray_internals
from raypar.rank.marks import CallMark

MOST = 256
ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_BY_VALUE = b"V"
_MISSING = object()


class _MayChange(Exception):
    """The function captures something whose state only pickling it again would show."""


class FunctionPickler:
    """Keeps the pickles of functions for a caller.

    The key is the code and everything captured, so a changed closure is a new entry.
    """

    def __init__(self) -> None:
        self._pickles: dict[Hashable, bytes] = {}
        self._names: weakref.WeakKeyDictionary[CodeType, tuple[str, ...] | None] = weakref.WeakKeyDictionary()

    def get(self, function: Any) -> bytes | None:
        """Return a function's pickle, or None if it has to be pickled with every call."""
        try:
            key = self._key(function, 0)
            if (data := self._pickles.get(key)) is None:
                if len(self._pickles) >= MOST:
                    self._pickles.clear()
                # A pickle ignores what follows its end. The random part tells a rank that this is a new definition.
                data = cloudpickle.dumps(function) + os.urandom(8) + (_BY_VALUE if type(key) is tuple else b"R")
                self._pickles[key] = data
        except Exception:
            return None
        return data

    def _key(self, value: Any, depth: int) -> Any:
        """Return something hashable that changes with the value, or raise `_MayChange`."""
        kind = type(value)
        if kind is FunctionType and not _by_name(value):
            return self._function_key(value, depth)
        if kind in ATOMS and (kind not in (str, bytes) or len(value) < 1024):
            return kind, repr(value)  # As values, 1 equals True and 0.0 equals -0.0.
        if kind is tuple and len(value) < 32 and depth < 8:
            return tuple(self._key(item, depth + 1) for item in value)
        if (
            value is _MISSING
            or kind is CallMark
            or (isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type) and _by_name(value))
        ):
            return value
        raise _MayChange

    def _function_key(self, function: FunctionType, depth: int) -> Any:
        code = function.__code__
        if (names := self._names.get(code, _MISSING)) is _MISSING:
            names = self._names[code] = _globals_read(code)
        if not isinstance(names, tuple) or depth > 4:
            raise _MayChange
        captured = [function.__globals__.get(name, _MISSING) for name in names]
        if function.__closure__:
            captured += [cell.cell_contents for cell in function.__closure__]
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            captured += [function.__defaults__, *(function.__kwdefaults__ or {}).items(), *function.__dict__.items()]
        # Code objects that differ only in their file compare equal, so go by identity.
        return (id(code), code, *[self._key(inner, depth + 1) for inner in captured])


class FunctionLoader:
    """Keeps the unpickled functions for a worker."""

    def __init__(self) -> None:
        self._functions: dict[bytes, Any] = {}

    def load(self, data: bytes) -> Any:
        function = self._functions.get(data)
        if function is None:
            function = pickle.loads(data)
            if data.endswith(_BY_VALUE):  # A name is looked up every time, since its module may have been reloaded.
                if len(self._functions) >= MOST:
                    self._functions.clear()
                self._functions[data] = function
        return function


def _by_name(value: Any) -> bool:
    """Whether cloudpickle sends only its name."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    if isinstance(value, ModuleType):
        return value.__name__ in sys.modules and not ray_internals.is_registered_by_value(value)
    if value.__module__ == "__main__" or "<" in value.__qualname__:
        return False
    return bool(ray_internals.is_pickled_by_reference(value))


def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """List the globals that a function reads.

    None if the code assigns to what it captures: each call must then start from the caller's values.
    """
    names: set[str] = set()
    for step in dis.get_instructions(code):
        rebinds = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        if rebinds or step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return None
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (more := _globals_read(inner)) is None:
                return None
            names.update(more)
    return None if "globals" in names else tuple(names)
