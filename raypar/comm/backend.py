"""What a durable group asks of a backend. `cpu.backend` and `cuda.backend` each implement it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.collectives import Collectives, copy_elements
from raypar.comm.records import OpRecord
from raypar.ipc.tensors import as_plain

# The timeout that torch's backends get. The coordinator keeps the time: it knows who is late.
NEVER = timedelta(days=24)


@dataclass(slots=True)
class Operation:
    """One collective, ready to run on any transport."""

    call: Callable[[Collectives, list[Tensor], list[Tensor]], dist.Work | None]  # Takes the outputs and the inputs.
    outputs: list[Tensor]
    inputs: list[Tensor]  # Those that are not also outputs.
    blocking: bool
    reduce_op: str | None = None  # Such as "sum".
    pattern: str | None = None  # For one that is made of sends and receives, a name for who sends to whom.
    writes: bool = True  # False if this rank only sends its `outputs`, as the root of a broadcast does.

    def run(self, on: Collectives, wait: Callable[[dist.Work], object]) -> None:
        """Run the collective on a transport, and `wait` for its work.

        Gloo and NCCL take a tensor's memory for its elements, so any other view goes through a copy.
        """
        outputs = list(map(as_plain, self.outputs))
        if (work := self.call(on, outputs, list(map(as_plain, self.inputs)))) is not None:
            wait(work)
        for given, used in zip(self.outputs, outputs, strict=True):
            if used is not given and self.writes:
                with torch.inference_mode(given.is_inference()):
                    copy_elements(given, used)


class P2PMessage(NamedTuple):
    """One send or receive."""

    tensor: Tensor
    record: OpRecord


class Backend(Protocol):
    """One group's traffic on one kind of device, for one epoch. It closes each record when its operation ends."""

    def collective(self, operation: Operation, record: OpRecord) -> dist.Work:
        """Run or queue one collective."""

    def barrier(self, record: OpRecord, blocking: bool) -> dist.Work: ...

    def exchange(self, messages: Sequence[P2PMessage]) -> list[dist.Work]:
        """Start these sends and receives so that none has to wait for another."""

    def abort(self) -> None:
        """Wake whatever waits on the host. Called from another thread."""

    def close(self) -> None:
        """Release the transports."""
