"""A group's operations on a GPU: queued at once, with no check and no synchronisation added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from raypar.comm.generation import Generation
from raypar.comm.gloo import NEVER, plain_group
from raypar.comm.operation import Operation
from raypar.comm.records import GroupInfo, Record
from raypar.comm.store import GenerationStore
from raypar.comm.work import Finished, OnDevice


def nccl_group(store: dist.Store, group: GroupInfo, rank: int, options: Any) -> Any:
    """Make an NCCL group. Its communicator connects at the first operation."""
    nccl: Any = dist.ProcessGroupNCCL
    options = options or nccl.Options()
    options._timeout = NEVER
    options.config.blocking = 0  # Only a non-blocking communicator can be aborted while it connects.
    options.global_ranks_in_group = list(group.members)
    options.group_name = group.key
    backend = nccl(store, group.members.index(rank), len(group.members), options)
    return plain_group(store, backend, dist.ProcessGroup.BackendType.NCCL, ("cuda",))


class CupyGroup:
    """Ray collective on CuPy's NCCL, with the life cycle of one of torch's groups."""

    supports_coalescing = True

    def __init__(self, generation: Generation, store: GenerationStore, group: GroupInfo) -> None:
        from raypar.comm.cupy_nccl import CupyCarrier
        from raypar.comm.ray_collective import ThroughRay

        index, size = group.members.index(generation.site.rank), len(group.members)
        carrier = CupyCarrier(generation, store, index, size)
        self._front = ThroughRay(index, size, carrier)
        self.abort = carrier.abort

    def shutdown(self) -> None:
        self._front.close()

    def name(self) -> str:
        return "nccl"

    def _get_backend(self, device: torch.device) -> CupyGroup:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._front, name)


class DeviceLine:
    """Hands operations straight to the backend, and leaves the journal a way to see when each has ended."""

    def __init__(self, generation: Generation, group: GroupInfo, make: Callable[[GenerationStore], Any]) -> None:
        self._generation = generation
        self._store = GenerationStore(generation, f"{group.key}/device")
        self.inner = make(self._store)
        self._batch: list[Record] | None = None

    def issue(self, operation: Operation, record: Record, blocking: bool) -> dist.Work:
        record.on_device = record.waited = True  # The first operation blocks the host until its peers come.
        try:
            work = getattr(self.inner, operation.method)(*operation.args)
        except Exception:
            self._generation.check()
            self._generation.journal.close(record)
            raise
        record.waited = blocking or (work is None and self._batch is None)
        if self._batch is not None:
            self._batch.append(record)
            return Finished(operation.outputs)
        return self._track([record], work) or Finished(operation.outputs)

    def start_batch(self, device: torch.device) -> None:
        self.inner._start_coalescing(device)
        self._batch = []

    def end_batch(self, device: torch.device) -> dist.Work:
        records, self._batch = self._batch or [], None
        return self._track(records, self.inner._end_coalescing(device)) or Finished(())

    def abort(self) -> None:
        self.inner.abort()

    def close(self) -> None:
        if not self._generation.aborted or isinstance(self.inner, CupyGroup):
            self.inner.shutdown()
        self._store.clear()

    def _track(self, records: Sequence[Record], work: dist.Work | None) -> dist.Work | None:
        journal = self._generation.journal
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            for record in records:
                journal.close(record)  # Polling would spoil the graph's capture.
        else:
            # A blocking collective runs on the caller's stream, and torch returns no work for it.
            ended = work.is_completed if work is not None else torch.cuda.current_stream().record_event().query
            for record in records:
                journal.close_when(record, ended)
        return None if work is None else OnDevice(self._generation, records, work)
