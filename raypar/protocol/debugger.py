"""Between a caller's console and the ranks' debuggers. It goes through the coordinator, so it needs no port."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raypar.protocol.calls import CallId
from raypar.protocol.commands import Command


class DebuggerPrompt(NamedTuple):
    """A rank's debugger at one moment."""

    stopped: bool = False  # The rank is in pdb, perhaps running a statement that was typed there.
    ready: bool = False  # pdb waits for a line.
    busy: bool = False  # The rank runs code, and may stop again.
    blocked: bool = False  # That code waits for other ranks.
    output: str = ""  # All that pdb has written since it got its last line.
    where: str = ""  # The file and line at which it stopped.
    lacks: Sequence[str] = ()  # It waits for the text of these files, such as a notebook's cells.
    raised_at: float | None = None  # In a post-mortem: when this rank raised, unless it was only interrupted.


@dataclass(frozen=True)
class GetPrompt(Command[DebuggerPrompt]):
    """Wait a moment for pdb to be ready."""


@dataclass(frozen=True)
class SendLine(Command[DebuggerPrompt]):
    """Give pdb a line that the user has typed."""

    line: str


@dataclass(frozen=True)
class SendSources(Command[DebuggerPrompt]):
    """Give pdb the text of the files that it lacks."""

    lines: Mapping[str, Sequence[str]]  # By file.


@dataclass(frozen=True)
class SkipBreakpoints(Command[DebuggerPrompt]):
    """Go on, and stop at no breakpoint until this call of the same lease has ended."""

    until: CallId


@dataclass(frozen=True)
class StartPostMortem(Command[DebuggerPrompt]):
    """Open pdb on the frames of the failed call, if the rank still has them."""


@dataclass(frozen=True)
class EndPostMortem(Command[DebuggerPrompt]):
    """Close pdb. The frames stay until the next call."""


DebugCommand = GetPrompt | SendLine | SendSources | SkipBreakpoints | StartPostMortem | EndPostMortem
