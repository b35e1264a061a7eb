"""The handle of an asynchronous operation on NCCL."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from raypar.comm.cuda import runtime
from raypar.comm.cuda.connection import InFlight, NcclConnection
from raypar.comm.work import FinishedWork


class NcclWork(FinishedWork):
    """The work of an operation that is queued on the GPU.

    As with torch's NCCL, `wait` makes the current stream wait. The host waits only in a barrier, or with a timeout.
    """

    def __init__(self, connection: NcclConnection, flight: InFlight, outputs: Sequence[Tensor]) -> None:
        super().__init__(outputs)
        self._connection = connection
        self._flight = flight
        self._records = flight.records

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._check()
        self._mark_wait()
        if timeout:
            self._connection.wait_for(self._records, timeout.total_seconds())
        for record in self._records:
            record.begin_waiting()
        self._flight.end.wait(runtime.current_stream(self._connection.device))
        if self._flight.held is not None:
            self._flight.held.clear()
        if self._records[0].op == "barrier":
            self._connection.wait_for(self._records)
        return True

    def is_completed(self) -> bool:
        if not torch.cuda.is_current_stream_capturing():
            self._connection.poll()
        self._check()
        return not self._is_open()

    def is_success(self) -> bool:
        return not (self._connection.epoch.aborted and self._is_open())

    def exception(self) -> BaseException | None:
        return None if self.is_success() else self._connection.epoch.error()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self._check()
        for record in self._records:
            record.has_future = True
        self._mark_wait()
        return runtime.future_after(self._connection.stream, self.outputs)

    def _mark_wait(self) -> None:
        """Record an event where the program's stream begins to wait, so that the wait can be timed."""
        if not self._records[0].waited and self._is_open():  # One in a CUDA graph's capture is closed.
            self._flight.since = self._connection.mark()

    def _is_open(self) -> bool:
        return self._connection.epoch.recorder.is_open(self._records[-1])

    def _check(self) -> None:
        """Raise if the epoch was aborted while this operation was open.

        An abort concerns only what had not ended before it.
        """
        if self._is_open():
            self._connection.epoch.check()
