"""How an error looks in IPython: the user's own frames, with their cells' names and lines."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from typing import Any

from raypar.util.sources import Origin, origin_of

_PLUMBING = tuple(f"{os.sep}{name}{os.sep}" for name in ("IPython", "asyncio", "concurrent"))
_FRAME_WITHOUT_LINE = re.compile(r'^( *)File "([^"\n]+)", line (\d+), in .*\n(?!\1  )', re.MULTILINE)


def current_shell() -> Any:
    """IPython's shell, if this process runs in one."""
    module = sys.modules.get("IPython")
    return getattr(module, "get_ipython", lambda: None)()


def for_ipython(error: BaseException) -> list[str]:
    """Return the lines that IPython shows for an error: its message, and then the user's own frames."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if origin_of(frame.filename) not in Origin.RAYPAR and not any(part in frame.filename for part in _PLUMBING)
    ]
    frames = [frame for frame in frames if not (frame.line or "").startswith("get_ipython().run_")]
    told = "\n".join([f"\x1b[31m{type(error).__name__}\x1b[39m: {error}", *getattr(error, "__notes__", ())])
    called = f"\n\nCalled from:\n{''.join(traceback.format_list(frames))}" if frames else ""
    return with_cells(told + called).splitlines()


def with_cells(text: str) -> str:
    """Add the source lines of notebook cells to a traceback from a rank.

    A rank has no file for a function that was defined in a cell. The kernel has the lines, and the cell's number.
    """

    def add_line(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[2], int(frame[3])).strip()
        return f"{frame[0]}{frame[1]}  {line}\n" if line else frame[0]

    return with_cell_names(_FRAME_WITHOUT_LINE.sub(add_line, text))


def with_cell_names(text: str) -> str:
    """Shorten the paths in a traceback: a cell's to its number, and a library's to its package."""

    def name_cell(path: re.Match[str]) -> str:
        known = current_shell().compile.format_code_name(path[0]) if current_shell() else None
        return f"<cell {known[1]}>" if known else path[0].rpartition("-packages/")[2]

    return re.sub(r'/[^\s"]+\.py|<ipython-input-[\w-]+>', name_cell, text)
