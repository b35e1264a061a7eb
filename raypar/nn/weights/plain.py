"""Python values in a checkpoint. They are read back with `weights_only`, which runs no code of theirs."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raypar.errors import UsageError

_SCALAR: Any = np.float64(0).__reduce__()[0]
_ARRAY: Any = np.empty(0).__reduce__()[0]
_NUMPY: tuple[Any, ...] = (
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
    # numpy 1 and 2 pickle under different names.
    *((each, f"numpy.{core}.multiarray.{each.__name__}") for each in (_SCALAR, _ARRAY) for core in ("core", "_core")),
)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def load(source: Path | io.BytesIO) -> Any:
    allowed = torch.serialization.get_safe_globals()  # The block would take these away too, when it ends.
    with torch.serialization.safe_globals([each for each in _NUMPY if each not in allowed]):
        return torch.load(source, map_location="cpu", weights_only=True)


def require_storable(name: str, value: Any) -> None:
    if _is_storable(value):
        return
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            require_storable(f"A key of {name}", key)
            require_storable(f"{name}[{key!r}]", each)
    raise UsageError(
        f"{name} is a {type(value).__name__}, but a checkpoint may hold only numbers, strings, tensors, arrays, and lists "
        "and dicts of them. For an object such as a scheduler, pass its state_dict()."
    )


def _is_storable(value: Any) -> bool:
    try:
        load(io.BytesIO(dumps(value)))
    except Exception:
        return False
    return True
