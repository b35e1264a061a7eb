"""Whose code a source file is. Every decision that depends on a file's path is made from this one answer."""

from __future__ import annotations

import enum
import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback


class Origin(enum.Flag):
    """The owners that a source file can have. Members combine with `|`."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # Any other installed package.
    PYTHON = enum.auto()  # The standard library, apart from the next two.
    IMPORT = enum.auto()  # Python's import machinery.
    RUNPY = enum.auto()  # What runs a script for `raypar run`.
    TORCH = enum.auto()
    RAY = enum.auto()
    WORKER = enum.auto()  # raypar's code between Ray and the user's function.
    COMM = enum.auto()  # raypar's collectives, and the waits in them.
    OTHER_RAYPAR = enum.auto()
    RAYPAR = WORKER | COMM | OTHER_RAYPAR


@functools.lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """Return whose code a file is. `file` is as a frame or a module on this machine gives it."""
    for prefix, origin in _prefixes():
        if file.startswith(prefix):
            return origin
    if "-packages" in file:
        return Origin.LIBRARY
    if file.startswith(("<frozen ", sysconfig.get_path("stdlib") + os.sep)):
        return Origin.PYTHON
    is_installed = file.startswith((os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib")))
    return Origin.LIBRARY if is_installed else Origin.USER


def imported_libraries() -> list[str]:
    """The names of the loaded modules, but for the user's own. Those may read the rank or its device as they load."""
    files = {name: inspect.getattr_static(module, "__file__", None) for name, module in list(sys.modules.items())}
    return [name for name, file in files.items() if isinstance(file, str) and origin_of(file) is not Origin.USER]


def callers_stacklevel() -> int:
    """Return the `stacklevel` for `warnings.warn` of the code that called raypar, if that is on this thread."""
    origins = (origin_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, origin in enumerate(origins, 1) if origin not in Origin.RAYPAR | Origin.PYTHON), 1)


@functools.cache
def _prefixes() -> list[tuple[str, Origin]]:
    return [
        (_folder("raypar", "worker"), Origin.WORKER),
        (_folder("raypar", "comm"), Origin.COMM),
        (_folder("raypar", "ipc"), Origin.COMM),
        (_folder("raypar"), Origin.OTHER_RAYPAR),
        (_folder("torch"), Origin.TORCH),
        (_folder("ray"), Origin.RAY),
        ("<frozen importlib", Origin.IMPORT),
        ("<frozen runpy>", Origin.RUNPY),
    ]


def _folder(package: str, subpackage: str = "") -> str:
    """Return a package's folder, with a separator at the end. The package is not imported, and need not be installed."""
    spec = importlib.util.find_spec(package)
    top = os.path.dirname(spec.origin) if spec and spec.origin else f"<no {package}>"
    return os.path.join(top, subpackage, "")
