"""Plain data in checkpoints and in messages between ranks. Reading it runs no code, whoever wrote it."""

from __future__ import annotations

import enum
import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from raypar.errors import UsageError
from raypar.rank.partial_tensor import Part

_SCALAR: Any = np.float64(0).__reduce__()[0]
_ARRAY: Any = np.empty(0).__reduce__()[0]
_NUMPY: tuple[Any, ...] = (
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
    # numpy 1 and 2 pickle under different names.
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (_SCALAR, _ARRAY)
        for core in ("core", "_core")
    ),
)


def dumps(value: Any) -> bytes:
    """Serialise a value in torch's own format."""
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def load(source: io.BytesIO) -> Any:
    """Read what `dumps` wrote. Only tensors, arrays and plain containers are allowed."""
    allowed = torch.serialization.get_safe_globals()  # The block would take these away too, when it ends.
    with torch.serialization.safe_globals([safe for safe in _NUMPY if safe not in allowed]):
        return torch.load(source, map_location="cpu", weights_only=True)


def pack(value: Any) -> bytes:
    """As `dumps`, but much faster for many small values, and it takes raypar's own named tuples too."""
    stream = io.BytesIO()
    _PlainPickler(stream, 4).dump(value)
    return stream.getvalue()


def unpack(data: bytes, classes: Mapping[str, Any] | None = None) -> Any:
    """Unpickle what `pack` takes, and the `classes` that are given by their full names. Anything else is an error."""
    return _PlainUnpickler(data, classes or {}).load()


def require_storable(name: str, value: Any) -> None:
    """Raise, and name the culprit within `value`, unless `load` could read it back."""
    if _is_storable(value):
        return
    if isinstance(value, Part):
        raise UsageError(f"{name} is one rank's part of a model. Give it a checkpoint of its own, as a module.")
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            require_storable(f"A key of {name}", key)
            require_storable(f"{name}[{key!r}]", inner)
    raise UsageError(
        f"{name} is a {type(value).__name__}, but a checkpoint may hold only numbers, strings, tensors, arrays, and lists "
        "and dicts of them. For an object such as a scheduler, pass its state_dict()."
    )


class _PlainPickler(pickle.Pickler):
    """Pickles containers as usual, and leaves every other object to `dumps`."""

    def reducer_override(self, value: Any) -> Any:
        is_builtin = isinstance(value, type | torch.dtype | torch.Size) or value is _loads
        return NotImplemented if is_builtin or _is_record(type(value)) else (_loads, (dumps(value),))


class _PlainUnpickler(pickle.Unpickler):
    """Refuses every class but those of plain data."""

    def __init__(self, data: bytes, classes: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = self._classes.get(f"{module}.{name}")
        loaded = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if found or isinstance(loaded, torch.dtype) or loaded is torch.Size or loaded is _loads or _is_record(loaded):
            return found or loaded
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no plain data")


def _is_record(kind: Any) -> bool:
    """Making one of raypar's named tuples or enums does nothing else."""
    return isinstance(kind, type) and issubclass(kind, tuple | enum.Enum) and kind.__module__.startswith("raypar.")


def _loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def _is_storable(value: Any) -> bool:
    try:
        load(io.BytesIO(dumps(value)))
    except Exception:
        return False
    return True
