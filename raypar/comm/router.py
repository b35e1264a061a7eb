"""Recording a group's operations, and handing each to the backend for its device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

import torch
import torch.distributed as dist

from raypar.comm import profiler_events
from raypar.comm.backend import Backend, Operation, P2PMessage
from raypar.comm.cpu.backend import CpuBackend
from raypar.comm.cuda.backend import NcclBackend
from raypar.comm.epoch import Epoch
from raypar.comm.fabric import Fabric
from raypar.comm.records import GroupInfo, Lane, OpRecord, Splits
from raypar.comm.signatures import shapes
from raypar.comm.work import BatchWork
from raypar.patches.torch_internals import c10d, is_profiling


class Router:
    """The part of a durable group that changes with the epoch."""

    def __init__(
        self,
        fabric: Fabric,
        group: GroupInfo,
        backend: str,
        timeout: float,
        options: c10d.ProcessGroupNCCL.Options | None = None,
    ) -> None:
        self.fabric = fabric
        self.group = group
        self.backend = backend  # "gloo" or "nccl". An NCCL group takes CPU tensors too.
        self.timeout = timeout
        self.device = fabric.site.device if backend == "nccl" else torch.device("cpu")
        self.through_ray = fabric.collectives == "ray"
        self._nccl_device = self.device if backend == "nccl" else None
        self._options = options
        self._lane = Lane(group.key)
        self._lock = threading.Lock()
        self._epoch = fabric.epoch
        self._cpu: CpuBackend | None = None
        self._nccl: NcclBackend | None = None
        self._batches: dict[int, tuple[BatchWork, list[P2PMessage]]] = {}  # Those that are open, by thread.

    def collective(
        self, operation: Operation, op: str, details: str, seconds: float, splits: Splits = None
    ) -> dist.Work:
        """Record a collective, and hand it to its backend. `seconds` is the operation's own timeout, if above 0."""
        epoch = self._current()
        backend = self._backend_for(operation.outputs[0].device if operation.outputs else self.device)
        record = OpRecord(
            self.group, self._lane, op, f"{op}({details})", seconds if seconds > 0 else self.timeout, splits
        )
        epoch.recorder.open(record)
        if is_profiling():
            issue = functools.partial(backend.collective, operation, record)
            work = profiler_events.record(self.backend, op, operation.inputs or operation.outputs, issue)
        else:
            work = backend.collective(operation, record)
        if self._batches and (batch := self._batches.get(threading.get_ident())):
            batch[0].works.append(work)
        return work

    def barrier(self, blocking: bool, seconds: float) -> dist.Work:
        epoch = self._current()
        backend = self._backend_for(self.device)
        record = OpRecord(self.group, self._lane, "barrier", "barrier()", seconds if seconds > 0 else self.timeout)
        epoch.recorder.open(record)
        if is_profiling():
            return profiler_events.record(self.backend, "barrier", (), lambda: backend.barrier(record, blocking))
        return backend.barrier(record, blocking)

    def planned_all_reduce(self, tensor: torch.Tensor, op: str, seconds: float = 0.0) -> bool:
        """Run a blocking all-reduce from the CPU's plan cache, if that has its shape. Peers need not do the same."""
        cpu = self._cpu
        if cpu is None or self.fabric.stale or self._epoch is not self.fabric.epoch or is_profiling():
            return False
        return cpu.planned_all_reduce(tensor, op, self._lane, seconds if seconds > 0 else self.timeout)

    def message(self, op: str, tensors: list[torch.Tensor], index: int | None, tag: int) -> dist.Work:
        """Send to, or receive from, the member at `index`."""
        if len(tensors) != 1:
            raise ValueError(f"{op} takes one tensor, not {len(tensors)}.")
        if index is not None and not 0 <= index < len(self.group.members):
            raise ValueError(f"The {self.group.label} group has {len(self.group.members)} ranks, so no rank {index}.")
        self._current()
        tensor = tensors[0]
        me = self.fabric.site.rank
        on_nccl = self._is_for_nccl(tensor.device)
        if tensor.layout != torch.strided or not (on_nccl or tensor.is_cpu):
            raise ValueError(f"A group can {op} only dense tensors, and CUDA tensors only if it is an NCCL group.")
        if on_nccl and index is None:
            raise ValueError("NCCL cannot receive from any source. Name the sender, or use a gloo group.")
        peer = None if index is None else self.group.members[index]
        source, target = (me, peer) if op == "send" else (peer, me)
        lane = Lane(self.group.key, source, target, 0 if on_nccl else tag)  # NCCL ignores tags.
        message = P2PMessage(tensor, OpRecord(self.group, lane, op, shapes(tensors), self.timeout))
        if batch := self._batches.get(threading.get_ident()):
            batch[1].append(message)
            return batch[0]
        if is_profiling():
            name = "recvAnySource" if index is None else op
            return profiler_events.record(self.backend, name, tensors, lambda: self._exchange([message])[0])
        return self._exchange([message])[0]

    def start_batch(self) -> None:
        """Begin a batch of sends and receives.

        This thread's messages are only collected until `end_batch`, so an error in between leaves NCCL as it was.
        """
        self._current()
        self._batches[threading.get_ident()] = BatchWork(), []

    def end_batch(self) -> dist.Work:
        """Start all the messages of this thread's batch together."""
        self._current()
        batch, messages = self._batches.pop(threading.get_ident())
        if len({message.tensor.device for message in messages}) > 1:
            raise ValueError("The tensors of one batch of sends and receives must all be on one device.")
        batch.end(self._exchange(messages) if messages else [])
        return batch

    def drop_batch(self) -> None:
        self._batches.pop(threading.get_ident(), None)

    def native_backend(self, device: torch.device) -> c10d.Backend | None:
        """Torch's own NCCL backend, if that carries this device's tensors. It lasts only until the next failure."""
        self._current()
        is_nccl = self._nccl_device is not None and device.type == self._nccl_device.type
        return self._nccl_backend().native if is_nccl else None

    def close(self) -> None:
        with self._lock:
            backends = self._cpu, self._nccl
            self._cpu = self._nccl = None
        for backend in backends:
            if backend is not None:
                self._epoch.release(backend)
        self.fabric.p2p.forget(self.group.key)

    def _exchange(self, messages: Sequence[P2PMessage]) -> list[dist.Work]:
        backend = self._backend_for(messages[0].tensor.device)
        for message in messages:
            self._epoch.recorder.open(message.record)
        return backend.exchange(messages)

    def _backend_for(self, device: torch.device) -> Backend:
        """Return the backend for tensors on this device. It is made at its first use in each epoch."""
        if self._nccl_device is not None and self._is_for_nccl(device):
            return self._nccl or self._nccl_backend()
        return self._cpu or self._cpu_backend()

    def _is_for_nccl(self, device: torch.device) -> bool:
        own = self._nccl_device
        if device == own:
            return True
        if own is not None and device.type == own.type:
            raise ValueError(f"This rank's GPU is {own}, but the tensor is on {device}. Use raypar.current().device.")
        return False

    def _cpu_backend(self) -> CpuBackend:
        with self._lock:
            if self._cpu is None:
                self._cpu = CpuBackend(self._epoch, self.fabric.p2p, self.group, self.through_ray)
                self._epoch.own(self._cpu)
            return self._cpu

    def _nccl_backend(self) -> NcclBackend:
        with self._lock:
            if self._nccl is None:
                connections = self.fabric.connections
                self._nccl = NcclBackend(self._epoch, connections, self.group, self.through_ray, self._options)
                self._epoch.own(self._nccl)
            return self._nccl

    def _current(self) -> Epoch:
        """Return the fabric's epoch, and forget the backends of an earlier one. Raises if it has been aborted."""
        if self.fabric.stale:
            self.fabric.catch_up()
        epoch = self.fabric.epoch
        if epoch is not self._epoch:
            with self._lock:
                if epoch is not self._epoch:
                    self._cpu = self._nccl = None
                    self._batches = {}
                    self._epoch = epoch
        if epoch.aborted or epoch.fault:
            epoch.check()
        return epoch
