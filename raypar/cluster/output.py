"""A rank's output. It goes to files, so that native code's is included and a crash loses none."""

from __future__ import annotations

import faulthandler
import io
import os
import signal
import sys
import threading

from raypar.cluster.protocol import Output

SUFFIXES = ((1, ".out"), (2, ".err"))
STACK_SUFFIX = ".stack"
DUMP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR1
MOST_BYTES = 16 << 20  # In one report.


class Capture:
    """Redirects the process's output, and hands out what is new. Ray's log folder keeps the files."""

    def __init__(self, files: str) -> None:
        self._lock = threading.Lock()
        self._readers: list[tuple[int, int]] = []
        for number, suffix in SUFFIXES:
            writer = os.open(files + suffix, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            os.dup2(writer, number)
            os.close(writer)
            self._readers.append((number, os.open(files + suffix, os.O_RDONLY)))
        sys.stdout, sys.stderr = (_unbuffered(number) for number, _ in SUFFIXES)
        faulthandler.enable(2, all_threads=False)
        # This handler needs no GIL, so it can show a rank that is stuck in native code.
        faulthandler.register(DUMP_SIGNAL, os.open(files + STACK_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def take(self, final: bool = True) -> Output:
        """A call's `final` report leaves nothing over for the next call's. It cuts the middle out of a flood."""
        found = []
        with self._lock:
            for number, reader in self._readers:
                try:
                    if first := os.read(reader, 256):
                        found.append((number, first + _rest(reader, final)))
                except OSError:
                    continue
        return found


def _rest(reader: int, final: bool) -> bytes:
    left, half = os.fstat(reader).st_size - os.lseek(reader, 0, os.SEEK_CUR), MOST_BYTES // 2
    if left <= MOST_BYTES or not final:
        return os.read(reader, min(left, MOST_BYTES))
    start = os.read(reader, half)
    os.lseek(reader, left - MOST_BYTES, os.SEEK_CUR)
    notice = f"\n... {left - MOST_BYTES:,} bytes are cut here; Ray's log folder has them all ...\n"
    return start + notice.encode() + os.read(reader, half)


def _unbuffered(number: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
