"""Letting `multiprocessing` send a script's own classes and functions to a rank's child processes.

It pickles them by name, but a rank's `__main__` is Ray's, and got them by value. So they go on by value.
"""

from __future__ import annotations

import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from ray import cloudpickle

from raypar import patches


def send_main_by_value() -> None:
    """From now on, `multiprocessing` pickles the script's classes and functions by value."""
    patches.wrap("multiprocessing.reduction:ForkingPickler.reducer_override", lambda original: _reduce)


def _reduce(pickler: ForkingPickler, value: Any) -> Any:
    is_of_script = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
    if is_of_script and getattr(sys.modules["__main__"], value.__qualname__.partition(".")[0], None) is not value:
        return _load, (cloudpickle.dumps(value),)
    return NotImplemented


def _load(data: bytes) -> Any:
    send_main_by_value()  # The child may send instances back.
    return cloudpickle.loads(data)
