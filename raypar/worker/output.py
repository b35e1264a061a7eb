"""A rank's output. It goes to files, so that native code's is included and a crash loses none."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import sys
import threading

from raypar.protocol.calls import REPORT, Output
from raypar.protocol.startup import DUMP_SIGNAL, Location
from raypar.rank import reports

MOST_BYTES = 16 << 20  # In one report.


class Capture:
    """Redirects the process's output, and hands out what is new. Ray's log folder keeps the files."""

    def __init__(self, here: Location) -> None:
        self._lock = threading.Lock()
        self._readers: dict[int, int] = {}  # By the descriptor that writes.
        for number, path in here.output_files.items():
            writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            os.dup2(writer, number)
            os.close(writer)
            self._readers[number] = os.open(path, os.O_RDONLY)
        self._taken = dict.fromkeys(self._readers, 0)  # Bytes.
        sys.stdout = _unbuffered(1)
        sys.stderr = _unbuffered(2)
        faulthandler.enable(2, all_threads=False)
        # This handler needs no GIL, so it can show a rank that is stuck in native code.
        faulthandler.register(DUMP_SIGNAL, os.open(here.stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def has_new(self) -> bool:
        if reports.unsent:
            return True
        try:
            for number, reader in self._readers.items():
                if os.lseek(reader, 0, os.SEEK_END) != self._taken[number]:
                    return True
        except OSError:  # The program has closed our descriptors.
            pass
        return False

    def take(self, final: bool = True) -> Output:
        """Return the output since the last time.

        A call's `final` report leaves nothing over for the next call's. It cuts the middle out of a flood.
        """
        if self.has_new():
            with self._lock, contextlib.suppress(OSError):
                written = [(number, data) for number in self._readers if (data := self._read(number, final))]
                return [*written, *((REPORT, reports.unsent.popleft()) for _ in range(len(reports.unsent)))]
        return ()

    def _read(self, number: int, final: bool) -> bytes:
        reader = self._readers[number]
        end = os.lseek(reader, 0, os.SEEK_END)
        start = self._taken[number] if self._taken[number] <= end else 0  # Else the file has been emptied.
        if end - start <= MOST_BYTES or not final:
            data = os.pread(reader, min(end - start, MOST_BYTES), start)
            self._taken[number] = start + len(data)
            return data
        self._taken[number] = end
        half = MOST_BYTES // 2
        notice = f"\n... {end - start - MOST_BYTES:,} bytes are cut here; Ray's log folder has them all ...\n"
        return os.pread(reader, half, start) + notice.encode() + os.pread(reader, half, end - half)


def _unbuffered(number: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
