"""The handles that durable groups return for their operations."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raypar.comm.epoch import Epoch
from raypar.comm.records import Aborted, OpRecord


class FinishedWork(dist.Work):
    """An operation that ended before its call returned."""

    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        return list(self.outputs)

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class PendingWork(FinishedWork):
    """An operation that another thread will `finish`."""

    def __init__(self, epoch: Epoch, record: OpRecord, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__(outputs)
        self.record = record
        self.source = -1
        self._epoch = epoch
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._signals: list[torch.futures.Future[Any]] = []

    def finish(self, error: BaseException | None = None) -> None:
        """End the operation, with an error if it has failed. Only the first call counts."""
        with self._lock:
            if self._ended.is_set():
                return
            self._error = error
            if error is None:
                self._epoch.recorder.close(self.record)  # A failed one stays open, as evidence.
            self._ended.set()
            signals, self._signals = self._signals, []
        for signal in signals:
            signal.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        self.record.waited = seconds is None
        self.record.waited_at = time.monotonic()
        if not self._ended.wait(seconds):
            self.record.waited_at = 0.0
            raise RuntimeError(f"Timed out after {seconds:g} s waiting for {self.record}")
        self._raise()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        # Future.set_exception only stores the exception as the value, and DDP's C++ would take it for tensors.
        # A callback that raises gives a future that has truly failed.
        def outcome(_: object) -> list[torch.Tensor]:
            self._raise()
            return self.result()

        self.record.has_future = True
        return self._signal().then(outcome)

    def when_ended(self, callback: Callable[[], None]) -> None:
        self._signal().add_done_callback(lambda _: callback())

    def _signal(self) -> torch.futures.Future[Any]:
        """Return a future that is done when the operation ends, well or badly."""
        signal: torch.futures.Future[Any] = torch.futures.Future()
        with self._lock:
            if self._ended.is_set():
                signal.set_result(None)
            else:
                self._signals.append(signal)
        return signal

    def _raise(self) -> None:
        if isinstance(self._error, Aborted):
            self._epoch.fail(str(self._error).removeprefix("raypar stopped this collective: "))
        if self._error is not None:
            raise self._error


class BatchWork(FinishedWork):
    """The operations that are issued between the start and the end of a batch. Its messages start at the end."""

    def __init__(self) -> None:
        super().__init__(())
        self.works: list[dist.Work] = []
        self._has_ended = False

    def end(self, messages: Sequence[dist.Work]) -> None:
        self.works += messages
        self._has_ended = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta(0)) for work in self._started())

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._started())

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._started())

    def exception(self) -> BaseException | None:
        return next((work.exception() for work in self._started() if not work.is_success()), None)

    def get_future(self) -> torch.futures.Future[Any]:
        futures = [work.get_future() for work in self._started()]
        for future in futures:
            if future.done():
                future.wait()  # A future on a GPU is done at once. This orders the streams, as `collect_all` does not.
        return torch.futures.collect_all(futures)

    def _started(self) -> list[dist.Work]:
        if not self._has_ended:
            raise RuntimeError(
                "This send or receive is in a batch that was never ended, so it has not started. "
                "Wait for it after the batch; and do not go on after an exception inside a _coalescing_manager."
            )
        return self.works
