"""The forms that a value travels in: plain bytes, a Parcel, an object ref to a Parcel, or Shared. None is itself."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from raypar.ipc import segments

INLINE_BYTES = 64 * 1024
IDLE_SECONDS = 2.0


class Parcel(NamedTuple):
    """A pickle, its large buffers, and the Ray references in it, which Ray itself must see to count them."""

    data: Any
    buffers: Sequence[Any]
    refs: Sequence[Any]

    @property
    def size(self) -> int:
        return (
            len(self.data) + sum(memoryview(each).nbytes for each in self.buffers) if self.buffers else len(self.data)
        )

    def copy(self) -> Parcel:
        """Cut it loose from the arrays that it was made of."""
        return Parcel(self.data, [bytes(_raw(each)) for each in self.buffers], self.refs) if self.buffers else self

    def __reduce__(self) -> tuple[Any, ...]:
        buffers = [each if type(each) is bytes else pickle.PickleBuffer(each) for each in self.buffers]
        return Parcel, (bytes(self.data), buffers, self.refs)


class Shared:
    """A parcel in a segment of shared memory, for processes on one node. It owns the descriptor."""

    def __init__(self, descriptor: int, spans: Sequence[tuple[int, int]]) -> None:
        self.descriptor, self.spans = descriptor, spans

    def open(self) -> Parcel:
        memory = segments.attach(self.descriptor, self.spans[-1][1], writable=False)
        data, *buffers = (memory[start:end] for start, end in self.spans)
        return Parcel(data, buffers, ())

    def __reduce__(self) -> tuple[Any, ...]:
        """Through Ray it goes as an ordinary parcel."""
        return self.open().__reduce__()

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)


class Pool:
    """Segments that are used again while large calls keep coming. Fresh memory costs several times the copy."""

    def __init__(self) -> None:
        self._free: list[Shared] = []
        self._timer: threading.Timer | None = None

    def write(self, parcel: Parcel) -> Shared | None:
        """None if shared memory is off or full, or the parcel holds references."""
        if parcel.refs:
            return None
        try:
            shared, spans, at = self._take(), [], 0
            for part in (memoryview(parcel.data), *map(_raw, parcel.buffers)):
                spans.append((at, at + part.nbytes))
                while part.nbytes:  # A write fails cleanly where a store into a mapping would be a bus error.
                    written = os.pwrite(shared.descriptor, part, at)
                    part, at = part[written:], at + written
                at += -at % 64
            os.ftruncate(shared.descriptor, at)
        except OSError:
            return None
        shared.spans = spans
        return shared

    def recycle(self, segments: Sequence[Shared]) -> None:
        """Take back segments that nobody reads any more. They are freed unless they are needed soon."""
        self._free = list(reversed(segments))
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(IDLE_SECONDS, self._free.clear)
        self._timer.daemon = True
        self._timer.start()

    def _take(self) -> Shared:
        try:
            return self._free.pop()
        except IndexError:
            return Shared(segments.create(), ())


def _raw(buffer: Any) -> memoryview:
    return pickle.PickleBuffer(buffer).raw()
