"""What a durable group asks of a backend. `cpu.backend` and `cuda.backend` each implement it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from raypar.comm.collectives import Collectives
from raypar.comm.records import Record

# The timeout that torch's backends get. The coordinator keeps the time: it knows who is late.
NEVER = timedelta(days=24)


@dataclass(slots=True)
class Operation:
    """One collective, ready to run on any transport."""

    run: Callable[[Collectives], dist.Work | None]
    outputs: Sequence[Tensor]
    blocking: bool
    reduce_op: str | None = None  # Such as "sum".
    pattern: str | None = None  # For one that is made of sends and receives, a name for who sends to whom.


class Message(NamedTuple):
    """One send or receive."""

    tensor: Tensor
    record: Record


class Backend(Protocol):
    """One group's traffic on one kind of device, for one epoch. It closes each record when its operation ends."""

    def collective(self, operation: Operation, record: Record) -> dist.Work: ...

    def barrier(self, record: Record, blocking: bool) -> dist.Work: ...

    def exchange(self, messages: Sequence[Message]) -> list[dist.Work]:
        """Start these sends and receives so that none has to wait for another."""

    def abort(self) -> None:
        """Wake whatever waits on the host. Called from another thread."""

    def close(self) -> None: ...
