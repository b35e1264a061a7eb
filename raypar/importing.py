"""Modules that are slow to import, or may not be installed."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Importing torch makes a great many objects and no garbage.

    Not scanning them takes a sixth off its time, and makes every later collection quick. Nothing that exists by the end
    is ever collected, so this is only for a process of raypar's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch` with the module: now if it is loaded, and otherwise as soon as the program has imported it."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    def __init__(self, name: str, patch: Patch) -> None:
        self._name = name
        self._patch = patch
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """It stays in place, since a program may ask for a module's spec long before it imports it."""
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                self._patch(module)

            spec.loader.exec_module = load_and_patch
        return spec
