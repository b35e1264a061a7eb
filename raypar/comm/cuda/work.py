"""The handle of an asynchronous operation on NCCL."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from raypar.comm.cuda import runtime
from raypar.comm.cuda.connection import Connection
from raypar.comm.records import Record
from raypar.comm.work import Finished


class Queued(Finished):
    """As with torch's NCCL, `wait` makes the current stream wait. The host waits only in a barrier, or with a timeout."""

    def __init__(
        self,
        connection: Connection,
        records: Sequence[Record],
        event: torch.cuda.Event,
        held: list[object],
        outputs: Sequence[Tensor],
    ) -> None:
        super().__init__(outputs)
        self._connection = connection
        self._records = records
        self._event = event
        self._held = held

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._check()
        if timeout:
            self._connection.wait_for(self._records, timeout.total_seconds())
        for record in self._records:
            record.begin_waiting()
        self._event.wait(runtime.current_stream(self._connection.device))
        self._held.clear()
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
        return runtime.future_after(self._connection.stream, self.outputs)

    def _is_open(self) -> bool:
        return self._connection.epoch.recorder.is_open(self._records[-1])

    def _check(self) -> None:
        """An abort concerns only what had not ended before it."""
        if self._is_open():
            self._connection.epoch.check()
