"""A rank's output. It goes to files, so that native code's is included and a crash loses none."""

from __future__ import annotations

import faulthandler
import io
import os
import signal
import sys
import threading
from os import SEEK_END, lseek

from raypar.protocol.calls import Output

SUFFIXES = ((1, ".out"), (2, ".err"))
STACK_SUFFIX = ".stack"
DUMP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR1
MOST_BYTES = 16 << 20  # In one report.


class Capture:
    """Redirects the process's output, and hands out what is new. Ray's log folder keeps the files."""

    def __init__(self, files: str) -> None:
        self._lock = threading.Lock()
        self._readers: list[int] = []
        self._taken = [0, 0]  # Bytes.
        for number, suffix in SUFFIXES:
            writer = os.open(files + suffix, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            os.dup2(writer, number)
            os.close(writer)
            self._readers.append(os.open(files + suffix, os.O_RDONLY))
        sys.stdout, sys.stderr = (_unbuffered(number) for number, _ in SUFFIXES)
        faulthandler.enable(2, all_threads=False)
        # This handler needs no GIL, so it can show a rank that is stuck in native code.
        faulthandler.register(DUMP_SIGNAL, os.open(files + STACK_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def take(self, final: bool = True) -> Output:
        """A call's `final` report leaves nothing over for the next call's. It cuts the middle out of a flood."""
        out, err = self._readers
        try:
            if lseek(out, 0, SEEK_END) == self._taken[0] and lseek(err, 0, SEEK_END) == self._taken[1]:
                return ()
            with self._lock:
                return [(number, data) for number, _ in SUFFIXES if (data := self._read(number - 1, final))]
        except OSError:  # The program has closed our descriptors.
            return ()

    def _read(self, index: int, final: bool) -> bytes:
        reader, half = self._readers[index], MOST_BYTES // 2
        end = lseek(reader, 0, SEEK_END)
        start = self._taken[index] if self._taken[index] <= end else 0  # Else the file has been emptied.
        if end - start <= MOST_BYTES or not final:
            data = os.pread(reader, min(end - start, MOST_BYTES), start)
            self._taken[index] = start + len(data)
            return data
        self._taken[index] = end
        notice = f"\n... {end - start - MOST_BYTES:,} bytes are cut here; Ray's log folder has them all ...\n"
        return os.pread(reader, half, start) + notice.encode() + os.pread(reader, half, end - half)


def _unbuffered(number: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
