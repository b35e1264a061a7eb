"""A group's collectives on the CPU: checked first, and run in the order they were issued."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist

from raypar.comm.backend import Operation, P2PMessage
from raypar.comm.cpu import shared_memory
from raypar.comm.cpu.gloo import GlooTransport
from raypar.comm.cpu.handshake import Handshake
from raypar.comm.cpu.p2p import P2P
from raypar.comm.epoch import Epoch
from raypar.comm.records import Aborted, GroupInfo, Lane, OpRecord
from raypar.comm.work import FinishedWork, PendingWork
from raypar.ipc import sockets

MOST_PLANS = 256


class CpuBackend:
    """Runs one group's CPU operations for one epoch.

    A blocking collective runs in its caller's thread. An asynchronous one, and any behind it, in a helper's.
    """

    def __init__(self, epoch: Epoch, p2p: P2P, group: GroupInfo, through_ray: bool) -> None:
        self._epoch = epoch
        self._p2p = p2p
        self._group = group
        self._handshake = Handshake(epoch, group)
        self._gloo = GlooTransport(epoch, group, through_ray)
        self._position = group.members.index(epoch.site.rank)
        self._shared: shared_memory.SharedTransport | None = None
        self._try_sharing = not through_ray
        self._running = threading.Lock()
        self._wake = threading.Condition()
        self._queue: deque[tuple[Operation, PendingWork, bool]] = deque()
        self._has_helper = self._closed = False
        # By type, shape and reduction: an all-reduce's plan and signature, or None if it has run only once.
        self._plans: dict[
            tuple[torch.dtype, torch.Size, str], tuple[shared_memory.AllReducePlan | None, str] | None
        ] = {}

    def collective(self, operation: Operation, record: OpRecord) -> dist.Work:
        # Gloo orders CUDA tensors after the issuing thread's stream, so those stay in that thread.
        if operation.blocking or not all(output.is_cpu for output in operation.outputs):
            record.waited = True
            if self._queue:
                with self._wake:
                    self._wake.wait_for(lambda: not self._queue)
            self._run(operation, record)
            self._epoch.recorder.close(record)
            if record.op == "all_reduce" and len(operation.outputs) == 1:
                self._remember_plan(operation, record)
            return FinishedWork(operation.outputs)
        work = PendingWork(self._epoch, record, operation.outputs)
        with self._wake:
            self._queue.append((operation, work, torch.is_inference_mode_enabled()))
            self._wake.notify_all()
            if not self._has_helper:
                self._has_helper = True
                sockets.background(self._collectives)
        return work

    def barrier(self, record: OpRecord, blocking: bool) -> dist.Work:
        # The handshake before each operation is a barrier.
        return self.collective(Operation(lambda on, outputs, inputs: None, [], [], blocking), record)

    def exchange(self, messages: Sequence[P2PMessage]) -> list[dist.Work]:
        p2p = self._p2p
        return [p2p.send(*message) if message.record.op == "send" else p2p.receive(*message) for message in messages]

    def planned_all_reduce(self, tensor: torch.Tensor, op: str, lane: Lane, timeout: float) -> bool:
        """Run a blocking all-reduce from a cached plan, and return True.

        False, with nothing done, if no plan suits this tensor, or other collectives have yet to run.
        """
        known = self._plans.get((tensor.dtype, tensor.shape, op))
        epoch = self._epoch
        if known is None or known[0] is None or self._queue or self._closed or epoch.aborted or epoch.fault:
            return False
        if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()) or tensor.is_neg():
            return False
        if not tensor.is_inference():
            tensor = tensor.data
        elif not torch.is_inference_mode_enabled():
            return False
        record = OpRecord(self._group, lane, "all_reduce", known[1], timeout, waited=True)
        epoch.recorder.open(record)
        with self._running:
            known[0](tensor, record)
        epoch.recorder.close(record)
        return True

    def abort(self) -> None:
        self._handshake.abort()
        self._gloo.abort()

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify_all()
            self._wake.wait_for(lambda: not self._queue)
        with self._running:
            self._handshake.close()
            self._gloo.close()
            self._shared = None
            self._plans = {}

    def _remember_plan(self, operation: Operation, record: OpRecord) -> None:
        """The second time that an all-reduce runs, make a plan for it. Many shapes never come again."""
        tensor = operation.outputs[0]
        op = operation.reduce_op
        if self._shared is None or op is None or not shared_memory.suits(operation):
            return
        key = tensor.dtype, tensor.shape, op
        if key not in self._plans:
            if len(self._plans) >= MOST_PLANS:
                self._plans = {}
            self._plans[key] = None
        elif self._plans[key] is None:
            self._plans[key] = self._shared.plan_all_reduce(tensor, op), record.signature

    def _run(self, operation: Operation, record: OpRecord) -> None:
        """Agree on an operation with the peers, and run it through shared memory if that suits, or else Gloo."""
        with self._running:
            self._epoch.check()
            try:
                if record.op == "barrier":
                    self._handshake.agree(record)
                    return
                if self._try_sharing:
                    self._handshake.agree(record)
                    self._shared = shared_memory.connect(self._handshake, self._position)
                    self._try_sharing = False
                if self._shared is not None and shared_memory.suits(operation):
                    self._shared.run(operation, record)
                else:
                    self._handshake.agree(record, spin=False)
                    self._gloo.run(operation)
            except Aborted:
                raise
            except Exception:
                # The transport refused the arguments. The program may catch that and go on.
                self._epoch.recorder.close(record)
                raise

    def _collectives(self) -> None:
        """The helper thread's loop."""
        while self._next():
            pass

    def _next(self) -> bool:
        """Run the oldest queued operation, once there is one. False when the backend has closed."""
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
            sockets.background(work.finish, failure)
        else:
            work.finish(failure)
        return True
