"""Collectives through shared memory, for CPU ranks on one node.

Each member has a segment with two halves. A round is: write one of your own, shake hands, read the
peers'. The handshake rings and waits for `doorbells`, which synchronise memory. A half is written again two rounds later,
and by then every peer has shown that it has done reading.

Reductions always run in rank order, so all ranks get the same bits, run after run.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.backend import Operation
from raypar.comm.collectives import Collectives, split_elements
from raypar.comm.cpu.handshake import Handshake
from raypar.comm.records import OpRecord
from raypar.comm.signatures import reduction
from raypar.ipc import doorbells, segments
from raypar.layout.shares import share_bounds
from raypar.patches.torch_internals import c10d

HALF_BYTES = 2 << 20
PART_BYTES = 1 << 20  # A large all-reduce goes in parts that stay in the processor's cache from copy to sum.
MOST_MEMBERS = 64
SEGMENT_BYTES = 2 * HALF_BYTES + MOST_MEMBERS * doorbells.BYTES
ONE_ROUND_BYTES = 64 << 10  # Below this, a second handshake costs more than every rank reducing everything.

AllReducePlan = Callable[[Tensor, OpRecord], None]

_ARITHMETIC = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
_BITWISE = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}
_HALVES = (torch.float16, torch.bfloat16)
_COMBINE = MappingProxyType(
    {
        **dict.fromkeys((torch.float32, torch.float64, *_HALVES), {**_ARITHMETIC, "avg": torch.add}),  # noqa: RUF024
        **dict.fromkeys(
            (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), _ARITHMETIC | _BITWISE
        ),
    }
)


def suits(operation: Operation) -> bool:
    """Whether shared memory can run this. It depends only on what the members have compared, so all decide alike."""
    op = operation.reduce_op
    return all(
        output.is_cpu and not output.is_sparse and (op is None or op in _COMBINE.get(output.dtype, ()))
        for output in operation.outputs
    )


def connect(handshake: Handshake, position: int) -> SharedTransport | None:
    """Swap segments with the peers. If any member cannot, none uses shared memory."""
    peers = handshake.peers or []
    own = None
    if len(peers) < MOST_MEMBERS and all(peer.socket.family == socket.AF_UNIX for peer in peers):
        with contextlib.suppress(OSError):
            own = segments.create(SEGMENT_BYTES)
    descriptors = [] if own is None else [own]
    memory = []
    try:
        answers = handshake.swap(0, own)
        descriptors += [peer_descriptors for _, theirs in answers for peer_descriptors in theirs]
        if len(descriptors) == len(peers) + 1:
            with contextlib.suppress(OSError):
                mapped = [segments.attach(descriptor, SEGMENT_BYTES, writable=True) for descriptor in descriptors]
                for peer in peers:
                    _doorbell(mapped[0], peer.position).create()
                memory = mapped
    finally:
        for passed in descriptors:
            os.close(passed)
    if not all([memory, *(count for count, _ in handshake.swap(len(memory)))]):
        return None
    handshake.use_doorbells(
        [
            (_doorbell(memory[0], peer.position), _doorbell(theirs, position))
            for peer, theirs in zip(peers, memory[1:], strict=True)
        ]
    )
    memory.insert(position, memory.pop(0))
    return SharedTransport(handshake, position, memory)


def _doorbell(segment: memoryview, receiver: int) -> doorbells.Doorbell:
    start = 2 * HALF_BYTES + receiver * doorbells.BYTES
    return doorbells.Doorbell(segment[start : start + doorbells.BYTES])


class SharedTransport(Collectives):
    """The collectives of one group, on the segments of all its members."""

    def __init__(self, handshake: Handshake, position: int, memory: Sequence[memoryview]) -> None:
        super().__init__(position, len(memory))
        self._handshake = handshake
        self._memory = memory
        self._slot_bytes = HALF_BYTES // self._size // 64 * 64
        self._half = 0
        self._bases = [ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in memory]
        self._views: dict[tuple[int, torch.dtype, int, int], list[Tensor]] = {}

    def run(self, operation: Operation, record: OpRecord) -> None:
        """Run one operation. It shakes hands at least once, even if it moves no data."""
        self._record = record
        self._met = False
        if any(output.is_inference() for output in operation.outputs) and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self.run(operation, record)
        operation.run(self, dist.Work.wait)
        if not self._met:
            self._meet()

    def plan_all_reduce(self, like: Tensor, op: str) -> AllReducePlan | None:
        """An all-reduce of contiguous tensors like this one, worked out in advance. None if it is empty or large."""
        me = self._me
        size = like.nbytes
        agree = self._handshake.agree
        if not 0 < size <= HALF_BYTES:
            return None
        if self._size > 2 and size > ONE_ROUND_BYTES:
            return self._in_shares(like.dtype, like.numel(), op)
        plain = self._size == 2 and op != "avg"
        combine: Any = _COMBINE[like.dtype][op]
        slots = [[slot.view(like.shape) for slot in self._slots(like.dtype, 0, like.numel(), half)] for half in (0, 1)]

        def all_reduce(tensor: Tensor, record: OpRecord) -> None:
            half = self._half
            ctypes.memmove(self._bases[me] + half * HALF_BYTES, tensor.data_ptr(), size)
            agree(record)
            self._half = half ^ 1
            if plain:  # This rank's own part is read from the tensor, which saves reading a copy.
                combine(slots[half][0], tensor, out=tensor) if me else combine(tensor, slots[half][1], out=tensor)
            else:
                self._combine(slots[half], tensor, op, tensor)

        return all_reduce

    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> None:
        self._all_reduce(tensors, reduction(opts.reduceOp))

    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> None:
        self._all_reduce(
            tensors if opts.rootRank == self._me else [tensors[0].detach().clone()], reduction(opts.reduceOp)
        )

    def _all_reduce(self, tensors: list[Tensor], op: str) -> None:
        for tensor in tensors:
            flat = _flat(tensor)
            plans: dict[int, AllReducePlan | None] = {}  # By length: all parts but the last have the same.
            for part in flat.split(PART_BYTES // flat.itemsize):
                plan = plans[len(part)] = plans.get(len(part)) or self.plan_all_reduce(part, op)
                if plan is not None:
                    plan(part, self._record)
                    self._met = True

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> None:
        self._reduce_scatter(_flat(outputs[0]), [_flat(tensor) for tensor in inputs[0]], reduction(opts.reduceOp))

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions) -> None:
        self._reduce_scatter(_flat(output), self._shares(_flat(input)), reduction(opts.reduceOp))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions) -> None:
        self._all_gather([_flat(tensor) for tensor in outputs[0]], _flat(inputs[0]))

    def _allgather_base(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> None:
        self._all_gather(self._shares(_flat(output)), _flat(input))

    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> None:
        is_root = opts.rootRank == self._me
        flat = _flat(tensors[0])
        for part in flat.split(HALF_BYTES // flat.itemsize):
            slot = self._slots(part.dtype, 0, part.numel())[opts.rootRank]
            if is_root:
                slot.copy_(part)
            self._meet()
            if not is_root:
                part.copy_(slot)

    def _exchange(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor]) -> None:
        nothing = next(iter({**receives, **sends}.values())).new_empty(0)
        members = range(self._size)
        outputs = [_flat(receives.get(member, nothing)) for member in members]
        self._all_to_all(outputs, [_flat(sends.get(member, nothing)) for member in members])

    def alltoall_base(
        self, output: Tensor, input: Tensor, rows_in: list[int], rows_out: list[int], opts: c10d.AllToAllOptions
    ) -> None:
        received = _flat(output).split(split_elements(output, rows_in, self._size))
        self._all_to_all(received, _flat(input).split(split_elements(input, rows_out, self._size)))

    def _in_shares(self, dtype: torch.dtype, count: int, op: str) -> AllReducePlan:
        """An all-reduce of up to a half's worth, in two rounds: each member reduces one share, and all collect them."""
        me = self._me
        item = dtype.itemsize
        agree = self._handshake.agree
        copy = ctypes.memmove
        shares = [(first * item, end - first) for first, end in share_bounds(count, self._size)]
        parts = [self._slots(dtype, *shares[me], half) for half in (0, 1)]

        def all_reduce(tensor: Tensor, record: OpRecord) -> None:
            half = self._half
            address = tensor.data_ptr()
            copy(self._bases[me] + half * HALF_BYTES, address, count * item)
            agree(record)
            self._combine(parts[half], total := parts[half ^ 1][me], op, total)
            agree(record)
            for base, (offset, length) in zip(self._bases, shares, strict=True):
                copy(address + offset, base + (half ^ 1) * HALF_BYTES + offset, length * item)

        return all_reduce

    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        self._require(inputs, output)
        step = self._slot_bytes // output.itemsize
        for start in range(0, max(tensor.numel() for tensor in inputs), step):
            self._post(inputs, start, step)
            part = output[start : start + step]
            parts = list(self._slots(part.dtype, self._me * self._slot_bytes, part.numel()))
            spare, parts[self._me] = parts[self._me], inputs[self._me][start : start + step]
            self._meet()
            self._combine(parts, part, op, spare)

    def _all_gather(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        self._require(outputs, input)
        step = HALF_BYTES // input.itemsize
        for start in range(0, max(output.numel() for output in outputs), step):
            parts = [output[start : start + step] for output in outputs]
            slots = [self._slots(input.dtype, 0, part.numel())[member] for member, part in enumerate(parts)]
            slots[self._me].copy_(input[start : start + step])
            self._meet()
            for member, (part, slot) in enumerate(zip(parts, slots, strict=True)):
                if member != self._me or outputs[member].data_ptr() != input.data_ptr():
                    part.copy_(slot)

    def _all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._require(inputs, outputs[self._me])
        step = self._slot_bytes // inputs[0].itemsize
        start = 0
        longest = max(tensor.numel() for tensor in inputs)
        while start == 0 or start < longest:
            self._post(inputs, start, step, own_too=True)
            parts = [output[start : start + step] for output in outputs]
            offset = self._me * self._slot_bytes
            slots = [self._slots(part.dtype, offset, part.numel())[member] for member, part in enumerate(parts)]
            self._meet()
            if start == 0:  # Swapping is safe only after a handshake has shown that all are in this operation.
                longest = max([longest, *(theirs for theirs, _ in self._handshake.swap(longest))])
            for part, slot in zip(parts, slots, strict=True):
                part.copy_(slot)
            start += step

    def _post(self, inputs: Sequence[Tensor], start: int, step: int, own_too: bool = False) -> None:
        """Write one round's part for each peer into that peer's slot."""
        for member, tensor in enumerate(inputs):
            if member != self._me or own_too:
                part = tensor[start : start + step]
                self._slots(part.dtype, member * self._slot_bytes, part.numel())[self._me].copy_(part)

    def _combine(self, parts: Sequence[Tensor], out: Tensor, op: str, spare: Tensor) -> None:
        """Reduce in rank order. Running totals go to `spare`, since `out` may be one of the parts."""
        combine: Any = _COMBINE[out.dtype][op]
        total = parts[0]
        if out.dtype in _HALVES and (self._size > 2 or op == "avg"):
            total = spare = total.float()  # Rounded once, at the end.
        for part in parts[1:-1]:
            total = combine(total, part, out=spare)
        if op == "avg":
            torch.div(combine(total, parts[-1], out=spare) if self._size > 1 else total, self._size, out=out)
        elif self._size > 1:
            combine(total, parts[-1], out=out)
        else:
            out.copy_(total)

    def _meet(self) -> None:
        """End a round: wait until every member has written its half, and turn to the other half."""
        self._handshake.agree(self._record)
        self._half = self._half ^ 1
        self._met = True

    def _slots(self, dtype: torch.dtype, offset: int, count: int, half: int | None = None) -> list[Tensor]:
        """The same place in every member's segment, by default for the coming round."""
        half = self._half if half is None else half
        key = (half, dtype, offset, count)
        if (views := self._views.get(key)) is None:
            if len(self._views) > 1024:
                self._views.clear()
            start = half * HALF_BYTES + offset
            with torch.inference_mode(False):
                views = self._views[key] = [
                    torch.frombuffer(view, dtype=dtype, count=count or 1, offset=start)[:count] for view in self._memory
                ]
        return views


def _flat(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor. Like torch's own collectives, writing this is hidden from autograd."""
    return tensor.data.view(-1)
