"""Showing the ranks' output at the caller, labelled by rank."""

from __future__ import annotations

import re
import sys
from typing import Protocol

from raypar.protocol.calls import Output

LONGEST_LINE = 1 << 16


class Sink(Protocol):
    """Where a call's output goes."""

    def write(self, rank: int, output: Output) -> None: ...

    def show(self) -> None:
        """All that has come so far has been written."""

    def flush(self) -> None:
        """The call is over."""


class Echo:
    """A sink that prints whole lines, each after its rank."""

    def __init__(self) -> None:
        self._partial: dict[tuple[int, int], bytes] = {}

    def write(self, rank: int, output: Output) -> None:
        for number, data in output:
            data = self._partial.pop((rank, number), b"") + data
            end = len(data) if len(data) > LONGEST_LINE and b"\n" not in data else _after_last_line(data)
            if data[end:]:
                self._partial[rank, number] = data[end:]
            _show(rank, number, data[:end])

    def show(self) -> None:
        """Each line is shown as it is written."""

    def flush(self) -> None:
        while self._partial:
            (rank, number), data = self._partial.popitem()
            _show(rank, number, data + b"\n")


class Silence:
    """A sink for a replay, whose output has been shown before."""

    def write(self, rank: int, output: Output) -> None:
        pass

    def show(self) -> None:
        pass

    def flush(self) -> None:
        pass


def _after_last_line(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def _show(rank: int, number: int, data: bytes) -> None:
    stream = sys.stdout if number == 1 else sys.stderr
    lines = re.findall(r"[^\r\n]*\r?\n|[^\r\n]+\r?", data.decode(errors="replace"))
    if lines and stream is not None:
        text = "".join(f"[rank {rank}] {line}" for line in lines)
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
