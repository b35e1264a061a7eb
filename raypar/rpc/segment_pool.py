"""Writing large payloads to shared memory."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence

from raypar.ipc import segments
from raypar.protocol.payloads import Payload, SharedPayload

IDLE_SECONDS = 2.0
MOST_SEGMENTS = 64  # Each holds a descriptor, and a long queue of calls must leave the program some.
ALIGNMENT = 64


class SegmentPool:
    """Writes payloads to segments of shared memory.

    Segments are used again while large calls keep coming, since fresh memory costs several times the copy.
    """

    def __init__(self) -> None:
        self._free: list[SharedPayload] = []
        self._alive: weakref.WeakSet[SharedPayload] = weakref.WeakSet()
        self._timer: threading.Timer | None = None

    def write(self, payload: Payload) -> SharedPayload | None:
        """Copy a payload into a segment.

        None if shared memory is off or full, too many segments are in use, or the payload holds references.
        """
        if payload.refs:
            return None
        try:
            shared = self._take()
            shared.spans = _write(shared.descriptor, [payload.data, *payload.buffers])
        except OSError:
            return None
        return shared

    def recycle(self, used: Sequence[SharedPayload]) -> None:
        """Take back segments that nobody reads any more. They are freed unless they are needed soon."""
        self._free = list(reversed(used))
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(IDLE_SECONDS, self._free.clear)
        self._timer.name = "raypar-segments"
        self._timer.daemon = True
        self._timer.start()

    def _take(self) -> SharedPayload:
        try:
            return self._free.pop()
        except IndexError:
            if len(self._alive) >= MOST_SEGMENTS:
                raise OSError("too many segments are in use") from None
        shared = SharedPayload(segments.create(), ())
        self._alive.add(shared)
        return shared


def _write(descriptor: int, parts: Sequence[bytes | memoryview]) -> list[tuple[int, int]]:
    """Write the parts one after another, and return where each is.

    Where memory is short, a write fails cleanly. A store into a mapping would be a bus error.
    """
    spans = []
    offset = 0
    for chunk in parts:
        part = memoryview(chunk)
        spans.append((offset, offset + len(part)))
        while part:
            written = os.pwrite(descriptor, part, offset)
            part = part[written:]
            offset += written
        offset += -offset % ALIGNMENT
    os.ftruncate(descriptor, offset)
    return spans
