"""A rank's side of `breakpoint()` and of `world.debug()`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
import traceback
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from raypar import patches
from raypar.comm.flight_recorder import POST_MORTEM_THREAD
from raypar.protocol.calls import CallId
from raypar.protocol.commands import Failure
from raypar.protocol.debugger import (
    DebugCommand,
    DebuggerPrompt,
    EndPostMortem,
    SendLine,
    SendSources,
    SkipBreakpoints,
    StartPostMortem,
)
from raypar.worker.gate import Gate

if TYPE_CHECKING:
    from raypar.worker.remote_pdb import RemotePdb

PROMPT_SECONDS = 0.15  # The control thread waits this long for pdb, so that a quick command needs one exchange.


class Debugger:
    """The program's threads stop in it, and the control thread brings it the caller's commands."""

    def __init__(self, gate: Gate, replay: threading.Event) -> None:
        self._gate = gate
        self._replay = replay
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._live: RemotePdb | None = None  # From a call's first breakpoint to its end.
        self._post_mortem: RemotePdb | None = None
        self._thread = threading.Thread()  # That of the post-mortem.
        self._failed: tuple[TracebackType, Failure] | None = None
        self._was_inspected = False
        self._skip_until = CallId(0, 0)
        sys.breakpointhook = self._breakpoint  # Ray's own would listen on a port.
        os.environ["PYTHONBREAKPOINT"] = "0"  # For child processes that are spawned.

    @property
    def stopped(self) -> bool:
        """Whether the running call is held in pdb."""
        live = self._live
        return live is not None and live.terminal.stopped

    def obey(self, command: DebugCommand) -> DebuggerPrompt:
        """Carry out a console's command, and return how pdb stands afterwards."""
        if isinstance(command, SkipBreakpoints):
            self._skip_until = command.until
            self._hang_up("continue")
        elif isinstance(command, StartPostMortem):
            self._start_post_mortem()
        elif isinstance(command, EndPostMortem):
            self._end_post_mortem()
        if (pdb := self._live or self._post_mortem) is None:
            return DebuggerPrompt(busy=self._gate.running)
        if isinstance(command, SendLine):
            pdb.terminal.send_line(command.line)
        elif isinstance(command, SendSources):
            pdb.terminal.send_sources(command.lines)
        prompt = pdb.terminal.prompt(PROMPT_SECONDS)
        failure = self._failed[1] if self._failed and pdb is self._post_mortem else None
        busy = not prompt.ready and (prompt.stopped or self._gate.running)
        return prompt._replace(busy=busy, raised_at=failure.at if failure and failure.own else None)

    def abort(self) -> None:
        """Make pdb quit, since the call is being stopped. No signal reaches pdb in an import or under a collective."""
        self._hang_up("quit")

    def end_call(self) -> None:
        if (live := self._live) is not None:
            sys.settrace(None)
            self._hang_up("continue")  # Another thread of the program's may be stopped.
            live.forget_breakpoints()
            self._live = None

    def keep_frames(self, frames: TracebackType | None, failure: Failure) -> None:
        """Keep a failed call's frames, for a post-mortem."""
        self.free_frames()
        self._failed = frames and (frames, failure)

    def free_frames(self) -> None:
        """Let go of a failed call's frames. After an out-of-memory error, their locals hold the memory."""
        if self._failed is None:
            return
        with self._lock:
            self._end_post_mortem()
            with contextlib.suppress(RuntimeError):
                traceback.clear_frames(self._failed[0])
            self._failed = None
        if self._was_inspected:  # pdb has copied the locals, and refers to itself.
            self._was_inspected = False
            gc.collect()

    def _breakpoint(self, *args: Any, frame: FrameType | None = None, **kwargs: Any) -> None:
        """What `breakpoint()` calls on a rank."""
        call = self._gate.call
        if call is None or self._replay.is_set() or self.stopped:
            return
        frame = frame or sys._getframe(1)
        if os.getpid() != self._pid or not self._gate.running:
            where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            print(f"raypar: the breakpoint at {where} is in a child process or between calls.", file=sys.stderr)
        elif call.lease != self._skip_until.lease or call.number > self._skip_until.number:
            self._live = self._live or _new_pdb()
            self._live.set_trace(frame)

    def _hang_up(self, last_line: str) -> None:
        if (live := self._live) is not None:
            live.terminal.hang_up(last_line)

    def _start_post_mortem(self) -> None:
        """Open pdb on the kept frames, in a thread of its own. A call would first restore the stateful objects."""
        with self._lock:
            self._end_post_mortem()
            if self._failed is not None:
                self._was_inspected = True
                pdb = self._post_mortem = _new_pdb()
                pdb.terminal.stopped = True
                self._thread = threading.Thread(
                    target=pdb.post_mortem, args=self._failed[:1], name=POST_MORTEM_THREAD, daemon=True
                )
                self._thread.start()

    def _end_post_mortem(self) -> None:
        with self._lock:
            if self._post_mortem is not None:
                self._post_mortem.terminal.hang_up("continue")
                self._post_mortem = None
                self._thread.join(PROMPT_SECONDS)
                if self._thread.is_alive():  # It is in a statement that was typed, which might never end.
                    thread = ctypes.c_ulong(self._thread.ident or 0)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))


def _new_pdb() -> RemotePdb:
    from raypar.worker.remote_pdb import RemotePdb

    return RemotePdb()


@functools.cache
def redirect_set_trace() -> None:
    """Make `pdb.set_trace()` the same as `breakpoint()`. By itself it would find no terminal, and end the call."""

    def set_trace(*args: Any, **kwargs: Any) -> None:
        sys.breakpointhook(frame=sys._getframe(2))  # The frame between is that of pdb's own function.

    patches.wrap("pdb:set_trace", lambda original: set_trace)
