"""Replacing the names that `table` lists, as soon as their modules are imported."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from raypar.errors import RayparError
from raypar.patches.private_names import unsupported_version
from raypar.patches.table import BY_TARGET

Wrapper = Callable[[Any], Any]  # Takes the original, and returns its replacement.

_originals: dict[str, Any] = {}
_missing: list[str] = []  # Targets that their modules have turned out to lack.


def wrap(target: str, wrapper: Wrapper) -> None:
    """Replace `target` by `wrapper(original)`: now if its module is loaded, and otherwise when that is imported.

    A second call replaces the first one's replacement. If the target is missing now, this raises. If that shows only at
    an import, the import goes on with a warning, and `require_applied` raises.
    """
    module = _listed(target).partition(":")[0]
    if module in sys.modules:
        _replace(target, wrapper, sys.modules[module])
        if target in _missing:
            raise unsupported_version([target])
    else:
        sys.meta_path.insert(0, _ImportHook(module, functools.partial(_replace, target, wrapper)))


def original(target: str) -> Any:
    """Return a target as it was before `wrap`."""
    return _originals.get(_listed(target)) or pkgutil.resolve_name(target)


@contextlib.contextmanager
def replaced(target: str, value: Any) -> Iterator[None]:
    """Give `target` another value for a block."""
    path, name = _listed(target).replace(":", ".").rsplit(".", 1)
    before = getattr(owner := pkgutil.resolve_name(path), name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def require_applied() -> None:
    """Raise if a library that has been imported lacks a name that raypar had to replace."""
    if _missing:
        raise unsupported_version(_missing[:1])


def _listed(target: str) -> str:
    if target not in BY_TARGET:
        raise RayparError(f"{target} is not in raypar/patches/table.py. Add it there, with its reason.")
    return target


def _replace(target: str, wrapper: Wrapper, module: ModuleType) -> None:
    *path, name = target.partition(":")[2].split(".")
    owner: Any = module
    for word in path:
        owner = getattr(owner, word, None)
    found = getattr(owner, name, None)
    if found is None and not BY_TARGET[target].may_be_absent:
        _missing.append(target)
        warnings.warn(str(unsupported_version([target])), stacklevel=1)
    elif owner is module and inspect.isfunction(function := inspect.unwrap(found)):  # type: ignore[arg-type]
        _redirect(function, wrapper(_originals.setdefault(target, _copy_of(function))))
    elif owner is not None:
        replacement = wrapper(found := _originals.setdefault(target, found))
        is_method = inspect.isfunction(found) and inspect.isfunction(replacement)
        setattr(owner, name, functools.wraps(found)(replacement) if is_method else replacement)


def _copy_of(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _redirect(function: Any, replacement: Callable[..., Any]) -> None:
    """Change a function's own code and not its module, since the program may have imported it by name already."""

    def redirected(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
        return _replacement(*args, **kwargs)

    function.__signature__ = inspect.signature(function)
    function.__code__, function.__defaults__ = redirected.__code__, None
    function.__kwdefaults__ = {"_replacement": replacement}


class _ImportHook:
    """Calls `patch` with one module, as soon as that has been executed."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Wrap the module's loader. The hook stays, since a program may ask for a spec long before it imports."""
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
