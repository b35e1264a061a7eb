"""The caller's side of the debugger: one prompt for all the ranks that are stopped in pdb."""

from __future__ import annotations

import bdb
import contextlib
import linecache
import logging
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

from raypar.errors import RayparError, UsageError
from raypar.ipc.polling import wait_until
from raypar.protocol.calls import CallId, Output
from raypar.protocol.debugger import (
    DebugCommand,
    DebuggerPrompt,
    EndPostMortem,
    GetPrompt,
    SendLine,
    SendSources,
    SkipBreakpoints,
    StartPostMortem,
)
from raypar.util.messages import fold, name_ranks
from raypar.util.tracebacks import current_shell, with_cell_names
from raypar.world.display.echo import Sink

HOLD_SECONDS = 2.0
HELP = """
On the ranks
============
rank N       go to another stopped rank
ranks        list the stopped ranks
all COMMAND  run it on each of them, as in `all p x.shape` or `all next`
continue     let them all go on
quit         cancel the call, or leave a post-mortem
"""
_CONTINUE = ("c", "cont", "continue")
_QUIT = ("q", "quit", "exit")

log = logging.getLogger(__name__)
_open_consoles: list[Console] = []


class Debuggers(Protocol):
    """The coordinator, as a console sees it."""

    def debug(
        self, command: DebugCommand, ranks: Collection[int]
    ) -> tuple[dict[int, DebuggerPrompt], dict[int, Output]]: ...

    def hold(self) -> None: ...


def has_terminal() -> bool:
    """Whether somebody can answer `input()`. A background job, or a notebook that a script runs, would wait for ever."""
    if (kernel := getattr(current_shell(), "kernel", None)) is not None:
        return bool(kernel._allow_stdin)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        in_foreground = os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        return in_foreground and (sys.stdout.isatty() or sys.stderr.isatty())
    return False


def is_in_use() -> bool:
    """Whether this process is at the prompt of any world."""
    return bool(_open_consoles)


class Console:
    """Takes the user's debugger commands, for one call or one post-mortem."""

    def __init__(self, debuggers: Debuggers, size: int, sink: Sink) -> None:
        self._debuggers = debuggers
        self._sink = sink
        self._prompts = dict.fromkeys(range(size), DebuggerPrompt())
        self._shown: dict[int, int] = {}  # How much of each rank's output has been.
        self._rank: int | None = None  # The one that the prompt is for. None once all have been told to go on.
        self._last_line = ""
        self._has_warned = False

    def attend(self) -> None:
        """Take commands until no rank is stopped. `quit` raises BdbQuit."""
        with self._holding():
            self._send(GetPrompt())
            while wait_until(self._settle, math.inf) and self._ready():
                self._obey(self._read())

    def skip(self, call: CallId) -> None:
        """Warn of the breakpoint, and have the ranks go on."""
        self._send(GetPrompt())
        if has_terminal():
            why = "the main thread is not waiting for this call. Call it directly, or wait in its future's result()"
        else:
            why = "this process has no terminal"
            call = call._replace(number=sys.maxsize)
        for where, ranks in self._places().items():
            log.warning("The breakpoint at %s, on %s, is skipped: %s.", where, name_ranks(ranks), why)
        self._send(SkipBreakpoints(call))

    def post_mortem(self, rank: int | None) -> None:
        """Open the prompt on the frames of the failed call."""
        if not has_terminal():
            raise UsageError("debug() needs a terminal or a notebook. The error's .traceback has the frames' lines.")
        try:
            self._send(StartPostMortem())
            stopped = {number: prompt for number, prompt in self._prompts.items() if prompt.stopped}
            if not stopped:
                raise UsageError("No rank has the frames of a failed call. They last only until the next call.")
            if rank is not None and rank not in stopped:
                raise UsageError(f"Rank {rank!r} has no failed frames. Choose among {name_ranks(list(stopped))}.")
            self._rank = (
                min(stopped, key=lambda number: stopped[number].raised_at or math.inf) if rank is None else rank
            )
            self._list()
            with contextlib.suppress(bdb.BdbQuit):
                self.attend()
        finally:
            with contextlib.suppress(RayparError):
                self._send(EndPostMortem())

    def _settle(self) -> bool:
        """Whether there is a rank to prompt for, or none is stopped any more. A death ends every stop."""
        own = DebuggerPrompt() if self._rank is None else self._prompts[self._rank]
        ready = self._ready()
        if self._rank is not None:
            self._show(self._rank)
        if own.ready or not any(prompt.stopped for prompt in self._prompts.values()):
            return True
        if ready and (own.blocked or not own.busy):
            if self._rank is None:
                self._list()
            else:
                print(f"Rank {self._rank} {'waits for other ranks' if own.blocked else 'has gone on'}.")
            self._go_to(ready[0])
            return True
        if own.blocked and not self._has_warned:
            print(
                f"Rank {self._rank} waits in a collective for ranks that are not at a prompt. Ctrl-C cancels the call."
            )
        self._has_warned = own.blocked
        self._send(GetPrompt())
        return False

    def _read(self) -> str:
        try:
            line = input(f"(rank {self._rank} pdb) ").strip()
        except EOFError:
            line = "quit"
        if line or not self._last_line.startswith("all "):  # Otherwise pdb repeats its own last command.
            self._last_line = line
        return self._last_line

    def _obey(self, line: str) -> None:
        """Carry out one typed line: here if it is about the ranks, and otherwise in the current rank's pdb."""
        assert self._rank is not None
        self._send(GetPrompt())  # More ranks may have stopped while the line was typed.
        for_all = re.fullmatch(r"all\s+([^\s(].*)", line)
        line = for_all[1] if for_all else line
        if line in _QUIT:
            raise bdb.BdbQuit
        if line in _CONTINUE:
            self._rank = None
            self._send(SendLine(line), self._ready())
        elif line == "ranks":
            self._list()
        elif chosen := re.fullmatch(r"rank\s+([0-9]{1,9})", line):
            self._go_to(int(chosen[1]))
        elif for_all:
            self._on_all(line)
        else:
            self._send(SendLine(line), [self._rank])
            if line in ("h", "help"):
                self._show(self._rank)
                print(HELP)

    def _on_all(self, line: str) -> None:
        """Send a line to every stopped rank, and show their answers together."""
        ranks = self._ready()
        self._send(SendLine(line), ranks)

        def have_answered() -> bool:
            if waited_for := [rank for rank in ranks if self._prompts[rank].busy and not self._prompts[rank].blocked]:
                self._send(GetPrompt())
            return not waited_for or not any(prompt.stopped for prompt in self._prompts.values())

        wait_until(have_answered, math.inf)
        for text, alike in fold((rank, self._unseen(rank)) for rank in ranks).items():
            if text:
                print(f"[{name_ranks(alike)}] {text}", end="")

    def _go_to(self, rank: int) -> None:
        if rank not in self._ready():
            print(f"Rank {rank} is not stopped.")
            self._list()
            return
        self._rank = rank
        print(self._unseen(rank) or with_cell_names(f"> {self._prompts[rank].where}\n"), end="")

    def _list(self) -> None:
        for where, ranks in self._places().items():
            print(f"Stopped at {where}: {name_ranks(ranks)}")

    def _places(self) -> dict[str, list[int]]:
        return fold((rank, with_cell_names(prompt.where)) for rank, prompt in self._prompts.items() if prompt.stopped)

    def _ready(self) -> list[int]:
        return sorted(rank for rank, prompt in self._prompts.items() if prompt.ready)

    def _show(self, rank: int) -> None:
        print(self._unseen(rank), end="", flush=True)

    def _unseen(self, rank: int) -> str:
        """Return the part of a rank's pdb output that has not been shown."""
        output = self._prompts[rank].output
        start, self._shown[rank] = self._shown.get(rank, 0), len(output)
        return re.sub(r"(?m)^[> ] \S+(?=\(\d+\))", lambda place: with_cell_names(place[0]), output[start:])

    def _send(self, command: DebugCommand, ranks: Collection[int] | None = None) -> None:
        """Give the ranks' debuggers a command, and note how they stand afterwards."""
        ranks = list(self._prompts) if ranks is None else ranks
        if isinstance(command, SendLine):
            for rank in ranks:  # Until it answers, which one that holds the GIL cannot.
                self._prompts[rank] = DebuggerPrompt(stopped=True, busy=True)
                self._shown[rank] = 0
        prompts, output = self._debuggers.debug(command, ranks)
        self._prompts |= prompts
        for rank in sorted(output):
            self._sink.write(rank, output[rank])
        self._sink.show()
        if lacking := {rank: prompt.lacks for rank, prompt in prompts.items() if prompt.lacks}:
            self._send(SendSources(_sources(lacking)), list(lacking))

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Keep telling the coordinator that this process is alive, while it waits in `input()`."""
        closed = threading.Event()
        threading.Thread(target=_repeat, args=(self._debuggers.hold, closed), name="raypar-hold", daemon=True).start()
        _open_consoles.append(self)
        try:
            yield
        finally:
            _open_consoles.remove(self)
            closed.set()


def _repeat(hold: Callable[[], None], closed: threading.Event) -> None:
    while not closed.wait(HOLD_SECONDS):
        hold()


def _sources(lacking: Mapping[int, Collection[str]]) -> dict[str, list[str]]:
    return {file: linecache.getlines(file) for files in lacking.values() for file in files}
