"""Recording a group's operations, and sending each down the line that suits its device."""

from __future__ import annotations

import threading
from typing import Any

import torch
import torch.distributed as dist

from raypar.comm.device import CupyGroup, DeviceLine, nccl_group
from raypar.comm.fabric import Fabric
from raypar.comm.generation import Generation
from raypar.comm.host import HostLine
from raypar.comm.operation import Operation, shapes
from raypar.comm.records import GroupInfo, Lane, Record
from raypar.comm.work import Several

MOST_REHEARSED = 256


class Router:
    """The part of a durable group that changes with the generation."""

    def __init__(self, fabric: Fabric, group: GroupInfo, backend: str, timeout: float, options: Any) -> None:
        self.fabric, self.group, self.backend, self.timeout = fabric, group, backend, timeout
        self.through_ray = fabric.collectives == "ray"
        self._options = options
        self._lane = Lane(group.key)
        self._lock = threading.Lock()
        self._generation = fabric.generation
        self._lines: dict[bool, HostLine | DeviceLine] = {}
        self._batch: list[dist.Work] | None = None
        self._rehearsed: dict[tuple[Any, ...], tuple[HostLine, Any, str] | None] = {}

    def collective(self, operation: Operation, op: str, details: str, splits: Any = None) -> dist.Work:
        options, generation = operation.args[-1], self._current()
        seconds = options.timeout.total_seconds()
        record = Record(
            self.group, self._lane, op, f"{op}({details})", seconds if seconds > 0 else self.timeout, splits
        )
        line = self._lines.get(self._is_direct(operation.device)) or self.line(operation.device)
        generation.journal.open(record)
        work = self._noted(line.issue(operation, record, not options.asyncOp))
        if op == "all_reduce" and not options.asyncOp and isinstance(line, HostLine) and len(operation.outputs) == 1:
            tensor = operation.outputs[0]
            if (key := (tensor.dtype, tensor.shape, int(options.reduceOp.op))) not in self._rehearsed:
                if len(self._rehearsed) >= MOST_REHEARSED:
                    self._rehearsed = {}
                self._rehearsed[key] = None  # Many shapes never come again.
            elif self._rehearsed[key] is None:
                self._rehearsed[key] = line, line.rehearse(operation), record.signature
        return work

    def repeat_all_reduce(self, tensor: torch.Tensor, op: Any, seconds: float = 0.0) -> bool:
        """Run a blocking all-reduce by the short way, if two like it have run. Peers may take either way."""
        known, generation = self._rehearsed.get((tensor.dtype, tensor.shape, int(op))), self._generation
        if known is None or known[1] is None or self.fabric.stale or generation is not self.fabric.generation:
            return False
        if generation.aborted or generation.fault or not (tensor.is_cpu and tensor.layout is torch.strided):
            return False
        if not tensor.is_contiguous() or tensor.is_neg():
            return False
        record = Record(self.group, self._lane, "all_reduce", known[2], seconds if seconds > 0 else self.timeout)
        if torch.is_inference_mode_enabled():
            return known[0].repeat(known[1], tensor if tensor.is_inference() else tensor.data, record)
        return not tensor.is_inference() and known[0].repeat(known[1], tensor.data, record)

    def message(self, op: str, tensors: list[torch.Tensor], index: int | None, tag: int) -> dist.Work:
        """Send to, or receive from, the member at `index`."""
        if len(tensors) != 1:
            raise ValueError(f"{op} takes one tensor, not {len(tensors)}.")
        if index is not None and not 0 <= index < len(self.group.members):
            raise ValueError(f"The {self.group.label} group has {len(self.group.members)} ranks, so no rank {index}.")
        generation, tensor, me = self._current(), tensors[0], self.fabric.site.rank
        peer = None if index is None else self.group.members[index]
        direct = self._is_direct(tensor.device)
        if not direct and (not tensor.is_cpu or tensor.layout != torch.strided):
            raise ValueError(f"A gloo group can {op} only dense CPU tensors. Use an NCCL group for CUDA tensors.")
        source, target = (me, peer) if op == "send" else (peer, me)
        lane = Lane(self.group.key, source, target, 0 if direct else tag)  # NCCL ignores tags.
        record = Record(self.group, lane, op, shapes(tensors), self.timeout)
        generation.journal.open(record)
        if direct:
            method, args = (op, (tensors, index, tag)) if index is not None else ("recv_anysource", (tensors, tag))
            return self.line(tensor.device).issue(Operation(method, args, tensors, tensor.device), record, False)
        mail = self.fabric.mail
        return self._noted(mail.send(tensor, record) if op == "send" else mail.receive(tensor, record))

    def start_batch(self, device: torch.device) -> None:
        self._current()
        line = self.line(device)
        if isinstance(line, DeviceLine):
            line.start_batch(device)
        else:
            self._batch = []

    def end_batch(self, device: torch.device) -> dist.Work:
        line = self.line(device)
        works, self._batch = self._batch or [], None
        return line.end_batch(device) if isinstance(line, DeviceLine) else Several(works)

    def line(self, device: torch.device) -> HostLine | DeviceLine:
        generation, direct = self._current(), self._is_direct(device)
        line = self._lines.get(direct)
        if line is None:
            with self._lock:
                if direct not in self._lines:
                    self._lines[direct] = (
                        self._device_line(generation) if direct else HostLine(generation, self.group, self.through_ray)
                    )
                    generation.own(self._lines[direct])
                line = self._lines[direct]
        return line

    def close(self) -> None:
        with self._lock:
            lines, self._lines, self._rehearsed = self._lines, {}, {}
        for line in lines.values():
            self._generation.release(line)
        self.fabric.mail.forget(self.group.key)

    def _is_direct(self, device: torch.device) -> bool:
        return self.backend == "nccl" and device.type == "cuda"

    def _device_line(self, generation: Generation) -> DeviceLine:
        if self.through_ray:
            return DeviceLine(generation, self.group, lambda store: CupyGroup(generation, store, self.group))
        rank = generation.site.rank
        return DeviceLine(generation, self.group, lambda store: nccl_group(store, self.group, rank, self._options))

    def _current(self) -> Generation:
        if self.fabric.stale:
            self.fabric.catch_up()
        generation = self.fabric.generation
        if generation is not self._generation:
            with self._lock:
                if generation is not self._generation:
                    self._lines, self._rehearsed, self._batch, self._generation = {}, {}, None, generation
        generation.check()
        return generation

    def _noted(self, work: dist.Work) -> dist.Work:
        if self._batch is not None:
            self._batch.append(work)
        return work
