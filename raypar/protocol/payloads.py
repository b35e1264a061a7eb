"""The forms in which a pickled value travels."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from raypar.ipc import segments
from raypar.protocol.refs import Ref

INLINE_BYTES = 64 * 1024  # A larger payload goes through shared memory or Ray's object store.


class Payload(NamedTuple):
    """A pickle, its arrays' memory, and the Ray references in it, which Ray itself must see to count them."""

    data: bytes | memoryview
    buffers: Sequence[bytes | memoryview] = ()
    refs: Sequence[Any] = ()

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))

    def copy(self) -> Payload:
        """A payload that no longer shares memory with the arrays that it was made of."""
        return Payload(self.data, [bytes(buffer) for buffer in self.buffers], self.refs) if self.buffers else self

    def __reduce__(self) -> tuple[Any, ...]:
        buffers = [buffer if type(buffer) is bytes else pickle.PickleBuffer(buffer) for buffer in self.buffers]
        return Payload, (bytes(self.data), buffers, self.refs)


class SharedPayload:
    """A payload in a segment of shared memory, for processes on one node. It owns the descriptor."""

    def __init__(self, descriptor: int, spans: Sequence[tuple[int, int]]) -> None:
        self.descriptor = descriptor
        self.spans = spans  # Where the pickle lies, and then each buffer.

    def open(self) -> Payload:
        """Map the segment, and return the payload in it, without a copy."""
        memory = segments.attach(self.descriptor, self.spans[-1][1], writable=False)
        data, *buffers = (memory[start:end] for start, end in self.spans)
        return Payload(data, buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through Ray it goes as an ordinary payload."""
        return self.open().__reduce__()

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)


AnyPayload = Payload | SharedPayload | Ref[Payload]
