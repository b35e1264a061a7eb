"""Bringing edited local modules up to date on a rank, as `%autoreload` does in the kernel."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from raypar.util.sources import Origin, origin_of


def edited_modules(since: float) -> Iterator[tuple[str, str]]:
    """The name and source of each module of the user's own that is loaded here, and was written after `since`."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType and name != "__main__" else None
        if isinstance(file, str) and file.endswith(".py") and origin_of(file) is Origin.USER:
            with contextlib.suppress(OSError, ValueError, SyntaxError):
                if os.stat(file).st_mtime > since:
                    yield name, importlib.util.decode_source(Path(file).read_bytes())


def refresh(sources: Mapping[str, str], since: float) -> None:
    """Run the edited modules again on this rank.

    `sources` come from the kernel, since this node may not see its files. Living objects get the new methods.
    """
    importlib.invalidate_caches()
    for name, source in {**dict(edited_modules(since)), **sources}.items():
        try:
            if name in sys.modules or _is_stale(name, source):
                _run_again(sys.modules.get(name) or importlib.import_module(name), source)
        except Exception as error:
            print(
                f"Reloading {name} failed: {''.join(traceback.format_exception_only(error))}", end="", file=sys.stderr
            )


def _is_stale(name: str, source: str) -> bool:
    """Whether importing it later would give an older text."""
    spec: Any = importlib.util.find_spec(name)
    return spec is not None and spec.loader.get_source(name) != source


def _run_again(module: Any, source: str) -> None:
    """Execute a module's new source in its namespace, and give living objects the new code."""
    if vars(module).get("_raypar_source") == source:
        return
    code = compile(source, module.__file__, "exec", dont_inherit=True)
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)

    def run(module: ModuleType) -> ModuleType:
        vars(module).update(attributes)
        exec(code, vars(module))
        return module

    attributes = {name: value for name, value in vars(module).items() if name.startswith("__")}
    if importlib.util.find_spec("IPython"):
        from IPython.extensions.autoreload import superreload

        superreload(module, run, attributes.setdefault("__raypar_replaced__", {}))
    else:
        run(module)
    module._raypar_source = source
