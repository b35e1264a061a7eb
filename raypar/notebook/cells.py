"""A rank's side of `%%ranks`: a namespace that lasts between cells."""

from __future__ import annotations

import ast
import asyncio
import base64
import functools
import importlib.util
import inspect
import linecache
import os
import sys
from collections.abc import Collection, Mapping
from types import CodeType
from typing import Any

from raypar.errors import did_you_mean
from raypar.notebook import slices, wire
from raypar.rank.state import current

BACKEND = "module://raypar.notebook.figures"
_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def compile_cell(source: str, name: str) -> list[CodeType]:
    """Compile a cell's statements, and then its last expression unless a semicolon hides that."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree: Any = compile(source, name, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
    last = tree.body[-1] if tree.body else None
    parts = [(tree, "exec")]
    if isinstance(last, ast.Expr):
        after = source.encode().splitlines()[(last.end_lineno or 1) - 1][last.end_col_offset :]
        if b";" not in after.partition(b"#")[0]:
            parts.append((ast.Expression(tree.body.pop().value), "eval"))
    return [compile(part, name, mode, _FLAGS, dont_inherit=True) for part, mode in parts]


class Namespace:
    """The variables of the cells on one rank."""

    def __init__(self) -> None:
        self._names: dict[str, Any] = {"__name__": "__main__", "display": self.display}
        os.environ["MPLBACKEND"] = BACKEND
        if "matplotlib" in sys.modules:
            sys.modules["matplotlib"].use(BACKEND)

    def run(self, source: str, name: str, ranks: Collection[int], mark: str) -> None:
        """Run a cell, if this rank is among `ranks`, and display its last value."""
        wire.marks[0] = mark
        self._names["ctx"] = current()
        if current().rank not in ranks:
            return
        value = None
        try:
            for code in compile_cell(source, name):
                value = eval(code, self._names)
                value = asyncio.run(value) if code.co_flags & inspect.CO_COROUTINE else value
            if value is not None:
                self.display(value)
        finally:
            if "matplotlib.pyplot" in sys.modules:
                importlib.import_module("raypar.notebook.figures").show()

    def push(self, values: Mapping[str, Any], ranks: Collection[int]) -> None:
        if current().rank in ranks:
            self._names.update(values)

    def pull(self, names: Collection[str], ranks: Collection[int]) -> list[Any] | None:
        if current().rank not in ranks:
            return None
        for name in names:
            if name not in self._names:
                raise NameError(f"This rank has no variable {name!r}.{did_you_mean(name, self._names)}")
        return [self._names[name] for name in names]

    def display(self, *values: Any) -> None:
        """Show values under the running cell."""
        for value in values:
            if type(value).__name__ == "Figure" and hasattr(value, "savefig"):
                importlib.import_module("raypar.notebook.figures").show_figure(value)
            else:
                held = slices.held_of(value, self._names.values())
                sys.stdout.write(wire.pack({wire.SLICES: held} if held else self._bundle(value)))

    def _bundle(self, value: Any) -> wire.Bundle:
        data = self._formatter.format(value)[0] if self._formatter else {"text/plain": repr(value)}
        return {
            kind: base64.b64encode(content).decode() if isinstance(content, bytes) else content
            for kind, content in data.items()
        }

    @functools.cached_property
    def _formatter(self) -> Any:
        if not importlib.util.find_spec("IPython"):
            return None
        from IPython.core.formatters import DisplayFormatter

        return DisplayFormatter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Namespace, ()  # A pulled function that calls `display` does not take every variable along.
