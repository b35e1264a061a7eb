"""A group's collectives on the CPU: checked first, and run in the order they were issued."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from raypar.comm import shared, wire
from raypar.comm.generation import Generation
from raypar.comm.gloo import GlooTransport
from raypar.comm.handshake import Handshake
from raypar.comm.operation import Operation
from raypar.comm.records import Aborted, GroupInfo, Record
from raypar.comm.work import Finished, Pending


class HostLine:
    """A blocking collective runs in its caller's thread. An asynchronous one, and any behind it, in a helper's."""

    def __init__(self, generation: Generation, group: GroupInfo, through_ray: bool) -> None:
        self._generation = generation
        self._handshake = Handshake(generation, group)
        self._gloo = GlooTransport(generation, group, through_ray)
        self._position = group.members.index(generation.site.rank)
        self._shared: shared.SharedTransport | None = None
        self._try_sharing = not through_ray
        self._turn = threading.Lock()
        self._wake = threading.Condition()
        self._queue: deque[tuple[Operation, Pending, bool]] = deque()
        self._has_helper = self._closed = False

    def issue(self, operation: Operation, record: Record, blocking: bool) -> dist.Work:
        # Gloo orders CUDA tensors after the issuing thread's stream, so those stay in that thread.
        if blocking or operation.device.type != "cpu":
            record.waited = True
            if self._queue:
                with self._wake:
                    self._wake.wait_for(lambda: not self._queue)
            self._run(operation, record)
            self._generation.journal.close(record)
            return Finished(operation.outputs)
        work = Pending(self._generation, record, operation.outputs)
        with self._wake:
            self._queue.append((operation, work, torch.is_inference_mode_enabled()))
            self._wake.notify_all()
            if not self._has_helper:
                self._has_helper = True
                wire.background(self._collectives)
        return work

    def rehearse(self, operation: Operation) -> shared.Repeat | None:
        """A short way to repeat an all-reduce that has just run, if shared memory has one."""
        op: Any = operation.args[-1].reduceOp.op
        return self._shared.rehearse(operation.outputs[0], op) if self._shared and shared.suits(operation) else None

    def repeat(self, all_reduce: shared.Repeat, tensor: torch.Tensor, record: Record) -> bool:
        """False, with nothing done, if other collectives have yet to run."""
        if self._queue or self._closed:
            return False
        journal, record.waited = self._generation.journal, True
        journal.open(record, depth=3)
        with self._turn:
            all_reduce(tensor, record)
        journal.close(record)
        return True

    def abort(self) -> None:
        self._handshake.abort()
        self._gloo.abort()

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify_all()
            self._wake.wait_for(lambda: not self._queue)
        with self._turn:
            self._handshake.close()
            self._gloo.close()
            self._shared = None

    def _run(self, operation: Operation, record: Record) -> None:
        with self._turn:
            self._generation.check()
            try:
                if self._try_sharing and operation.method != "barrier":
                    self._handshake.agree(record)
                    self._shared = shared.connect(self._handshake, self._position)
                    self._try_sharing = False
                if self._shared is not None and shared.suits(operation):
                    self._shared.run(operation, record)
                    return
                self._handshake.agree(record, spin=operation.method == "barrier")
                if operation.method != "barrier":
                    self._gloo.run(operation)
            except Aborted:
                raise
            except Exception:
                self._generation.journal.close(record)  # The arguments were refused, and the program may go on.
                raise

    def _collectives(self) -> None:
        while self._next():
            pass

    def _next(self) -> bool:
        with self._wake:
            self._wake.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                self._has_helper = False
                return False
            operation, work, inference = self._queue[0]
        failure = None
        try:
            with torch.inference_mode(inference), torch.no_grad():
                self._run(operation, work.record)
        except Exception as error:
            failure = error.with_traceback(None)
        with self._wake:
            self._queue.popleft()
            self._wake.notify_all()
        if work.record.has_future:
            # A future's callback may issue a collective and wait for it, as DDP's PowerSGD hook does.
            wire.background(work.finish, failure)
        else:
            work.finish(failure)
        return True
