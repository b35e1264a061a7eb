"""All of an epoch's NCCL connections, which are polled, waited for and aborted together."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import torch

from raypar.comm.cuda import graphs
from raypar.comm.cuda.connection import NcclConnection, poll_until
from raypar.comm.epoch import Epoch
from raypar.comm.records import ABORT_SECONDS, OpRecord

CLOSE_SECONDS = 5.0

log = logging.getLogger(__name__)


class NcclConnections:
    """The open connections of one epoch."""

    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._lock = threading.Lock()
        self.open: list[NcclConnection] = []
        self._aborts: list[threading.Thread] | None = None

    def add(self, connection: NcclConnection) -> None:
        with self._lock:
            self._epoch.check()
            self.open.append(connection)

    def release(self, connection: NcclConnection) -> None:
        """Free the connection of a group that the program has destroyed, unless recovery is going to."""
        if not self._epoch.aborted:
            connection.wait_for(_begin_waiting(connection.unfinished()))
            with self._lock:
                self._epoch.check()
                self.open.remove(connection)
            graphs.release([connection])
            # NCCL may wait here until the peers on this node destroy theirs, which they need not ever do.
            closing = _thread(connection.close)
            closing.start()
            closing.join(CLOSE_SECONDS)

    def poll(self) -> None:
        """Close the records of all operations that have ended on the device."""
        for connection in list(self.open):
            with contextlib.suppress(RuntimeError):  # After a sticky CUDA error, nothing is known to have ended.
                connection.poll()
                connection.notice_wait()

    def wait(self, wanted: Callable[[OpRecord], bool]) -> None:
        """Block the host until the `wanted` operations have truly ended, or raise `Aborted`."""
        if torch.cuda.is_current_stream_capturing():
            return
        chosen = {
            connection: _begin_waiting(list(filter(wanted, connection.unfinished()))) for connection in list(self.open)
        }
        for connection, records in chosen.items():
            connection.wait_for(records)
        if any(record.waited for connection in chosen for record in connection.unfinished()):
            # Those are other threads'. They count too if this thread's stream is behind them.
            poll_until(torch.cuda.current_stream().record_event().query, self._epoch)
            self._epoch.check()

    @property
    def live(self) -> int:
        """How many communicators have yet to be aborted."""
        with self._lock:
            if self._aborts is None:
                return sum(connection.size > 1 for connection in self.open)
            return sum(thread.is_alive() for thread in self._aborts)

    @property
    def aborting(self) -> bool:
        """Whether kernels may have been released, so that the program may have read garbage."""
        return bool(self._aborts)

    def begin_abort(self) -> None:
        """Abort all communicators at once. In turn, each abort would wait for the kernels of those yet to come."""
        self._epoch.abort()
        with self._lock:
            if self._aborts is None:
                steps = [connection.abort for connection in self.open if connection.size > 1]
                if steps:
                    steps.append(lambda: graphs.release(list(self.open)))
                self._aborts = [_thread(step) for step in steps]
                for thread in self._aborts:
                    thread.start()

    def wait_for_abort(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._aborts or ():
            thread.join(max(0.0, deadline - time.monotonic()))

    def abort(self) -> None:
        """Do nothing, as the epoch ends on the host; `begin_abort` follows once all ranks have been told.

        An aborted kernel can let a peer's finish with garbage.
        """

    def close(self) -> None:
        self.begin_abort()
        self.wait_for_abort(ABORT_SECONDS)
        while self.open and not self.live:
            self.open.pop().close()


def _thread(step: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        try:
            step()
        except RuntimeError:
            # An abort releases the kernels first of all, and what fails after that only leaves memory behind.
            log.debug("NCCL could not free a communicator.", exc_info=True)

    return threading.Thread(target=run, name="raypar-nccl", daemon=True)


def _begin_waiting(records: list[OpRecord]) -> list[OpRecord]:
    for record in records:
        record.begin_waiting()
    return records
