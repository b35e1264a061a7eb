"""pdb, with its lines coming from another thread and its output kept for that thread to fetch."""

from __future__ import annotations

import bdb
import io
import linecache
import pdb
import threading
from collections.abc import Mapping, Sequence
from types import FrameType, TracebackType
from typing import Any

from raypar.protocol.debugger import DebuggerPrompt
from raypar.util.sources import Origin, origin_of

MOST_CHARACTERS = 1 << 20  # Of one command's output.
_HIDDEN = Origin.WORKER | Origin.COMM | Origin.RAY | Origin.RUNPY


class Terminal(io.StringIO):
    """What pdb reads from and writes to."""

    def __init__(self) -> None:
        super().__init__()
        self.stopped = False
        self._changed = threading.Condition()
        self._where = ""
        self._lacks: Sequence[str] = ()
        self._waiting = False
        self._line = ""
        self._last_line: str | None = None  # Once it is set, nothing is asked any more.

    def prompt(self, seconds: float) -> DebuggerPrompt:
        """Wait up to `seconds` for pdb to need something."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting, seconds)
            output = self.getvalue()
            if len(output) > MOST_CHARACTERS:
                output = f"{output[:MOST_CHARACTERS]}\n... the rest is cut ...\n"
            ready = self._waiting and not self._lacks
            return DebuggerPrompt(self.stopped, ready, output=output, where=self._where, lacks=self._lacks)

    def send_line(self, line: str) -> None:
        with self._changed:
            if self._waiting and not self._lacks:
                self.seek(self.truncate(0))
                self._line = line
                self._wake()

    def send_sources(self, lines: Mapping[str, Sequence[str]]) -> None:
        with self._changed:
            if self._lacks:
                for file in self._lacks:
                    linecache.cache[file] = (0, None, list(lines.get(file, ())), file)
                self._wake()

    def hang_up(self, last_line: str) -> None:
        """From now on, this is the answer at every prompt."""
        with self._changed:
            self._last_line = last_line
            self.stopped = False
            self._wake()

    def begin_stop(self, frames: Sequence[tuple[FrameType, int]]) -> None:
        """Note where pdb has stopped, and ask the caller for the source files that are missing here.

        A function from a notebook, or from a script on another node, has no file here. The caller has its text.
        """
        files = {frame.f_code.co_filename for frame, _ in frames if origin_of(frame.f_code.co_filename) is Origin.USER}
        with self._changed:
            self.stopped = self._last_line is None
            self._where = f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}"
            self._lacks = [file for file in files if not linecache.getlines(file) and file not in linecache.cache]
            if self._lacks:
                self._wait()

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        with self._changed:
            self._wait()
            return f"{self._last_line or self._line}\n"

    def _wait(self) -> None:
        """Wait for the caller's next line. If the caller vanishes, the next one has the call cancelled, and that hangs up."""
        self._waiting = self._last_line is None
        self._changed.notify_all()
        self._changed.wait_for(lambda: not self._waiting)

    def _wake(self) -> None:
        self._waiting = False
        self._lacks = ()
        self._changed.notify_all()


class RemotePdb(pdb.Pdb):
    """pdb on a `Terminal`, which shows none of raypar's own frames."""

    def __init__(self) -> None:
        self.terminal = terminal = Terminal()
        skipped = ["raypar.comm.*", "raypar.ipc.*"]
        super().__init__(stdin=terminal, stdout=terminal, skip=skipped, nosigint=True, readrc=False)
        self.prompt = ""  # The console shows its own.

    def post_mortem(self, frames: TracebackType) -> None:
        self.reset()
        self.interaction(None, frames)

    def interaction(self, frame: FrameType | None, frames: Any) -> None:
        if frame is not None and origin_of(frame.f_code.co_filename) is Origin.WORKER:
            self.set_continue()  # A step has left the user's function.
            return
        stack, index = self.get_stack(frame, frames)
        try:
            self.terminal.begin_stop(stack[: index + 1])
            super().interaction(frame, frames)
        finally:
            self.terminal.stopped = False

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Return the stack without the frames that run the call.

        A post-mortem starts in the innermost frame of the user's own.
        """
        stack, index = super().get_stack(f, t)
        shown = [entry for entry in stack if origin_of(entry[0].f_code.co_filename) not in _HIDDEN or entry[0] is f]
        if not shown:
            return stack, index
        own = [at for at, (frame, _) in enumerate(shown) if origin_of(frame.f_code.co_filename) is Origin.USER]
        chosen = [at for at, (frame, _) in enumerate(shown) if frame is f] or own
        return shown, chosen[-1] if chosen else len(shown) - 1

    def do_interact(self, arg: str) -> None:
        self.error("A rank has no terminal of its own. Type statements at this prompt.")

    def forget_breakpoints(self) -> None:
        """Clear all breakpoints, which bdb would keep for the whole process."""
        self.clear_all_breaks()
        bdb.Breakpoint.clearBreakpoints()
